// The activations, by their names in spec/activations.py. ACTIVATION is one of them, and
// numerics/activations.py defines the arithmetic. NaN stays NaN in each.
#pragma once

#include "instructions.cuh"

// One expert's. Only those are set that the layer has, as HAS_ALPHA, HAS_BETA and HAS_LIMIT say.
struct Terms {
  float alpha, beta, limit, up_limit;

  DEVICE float applied_to_up(float up) const {
    if (HAS_LIMIT) up = at_least(at_most(up, up_limit), -up_limit);
    return HAS_BETA ? up + beta : up;
  }
};

DEVICE float times_sigmoid(float value, float of) {
  return value * quick_reciprocal(1 + quick_exp2(of * -1.442695f));
}

// As `quick_swiglu` in language.py, which explains it.
DEVICE float quick_silu(float gate) {
  const float size = fabsf(gate), e = quick_exp2(size * -1.442695f);
  const float cubic = fmaf(fmaf(fmaf(e, 0.221837f, -0.665511f), e, 0.942808f), e, -0.998267f);
  return fmaf(size * e, cubic, fmaxf(gate, 0));
}

// Beside FP8 weights, the result is rounded to FP8. Beside four bits, it stays in bf16.
DEVICE float silu(float gate) { return FOUR_BITS ? times_sigmoid(gate, gate) : quick_silu(gate); }

DEVICE float SwiGLU(float gate, float up, const Terms& terms) {
  if (HAS_LIMIT) gate = at_most(gate, terms.limit);
  const float swish = HAS_ALPHA ? times_sigmoid(gate, terms.alpha * gate) : silu(gate);
  return terms.applied_to_up(up) * swish;
}

DEVICE float SwiGLUStep(float gate, float up, const Terms& terms) {
  return terms.applied_to_up(up) * at_most(silu(gate), terms.limit);
}

// (1 + tanh(z)) / 2 is sigmoid(2z).
DEVICE float GeGLU(float gate, float up, const Terms& terms) {
  if (HAS_LIMIT) gate = at_most(gate, terms.limit);
  const float twice_z = gate * 1.5957691f * fmaf(0.044715f * gate, gate, 1);
  return terms.applied_to_up(up) * times_sigmoid(gate, twice_z);
}

// Without a gate, a value is passed as both.
DEVICE float ReLU2(float value, float, const Terms& terms) {
  if (HAS_LIMIT) value = at_most(value, terms.limit);
  value = at_least(value, 0);
  return value * value;
}
