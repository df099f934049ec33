"""The activations and the terms, on the device. `numerics.activations` defines the arithmetic."""

import triton.language as tl

from fi_compat.kernels.common.language import (
    Value,
    constexpr,
    device_function,
    quick_swiglu,
    swiglu,
)

_GELU_SLOPE = tl.constexpr(2 * 0.7978845608028654)


@device_function
def activated(
    gate: Value,
    up: Value,
    expert: Value,
    column: Value,
    bias: Value,
    alpha: Value,
    beta: Value,
    limit: Value,
    up_limit: Value,
    INNER: constexpr,
    ACTIVATION: constexpr,
    FOR_FP8: constexpr = False,
) -> Value:
    """`column` broadcasts to `gate`, and absent terms are None. Without a gate, `up` is unused."""
    GATED: constexpr = ACTIVATION != "ReLU2"
    if bias is not None:
        at = bias + expert * (2 * INNER if GATED else INNER) + column
        gate += tl.load(at)
        if GATED:
            up += tl.load(at + INNER)
    # Comparisons keep NaN, which the GPU's minimum and maximum would drop.
    if limit is not None:
        most, bound = tl.load(limit + expert), tl.load(up_limit + expert)
        if ACTIVATION != "SwiGLUStep":
            gate = tl.where(gate > most, most, gate)
        up = tl.where(up > bound, bound, tl.where(up < -bound, -bound, up))
    if beta is not None:
        up += tl.load(beta + expert)

    if ACTIVATION == "ReLU2":
        result = tl.where(gate < 0, 0.0, gate * gate)
    elif ACTIVATION == "GeGLU":  # (1 + tanh(z)) / 2 is sigmoid(2z).
        result = up * gate / (1 + tl.exp(-gate * _GELU_SLOPE * (1 + 0.044715 * gate * gate)))
    elif ACTIVATION == "SwiGLUStep":  # It always has a limit.
        silu = quick_swiglu(gate, 1.0) if FOR_FP8 else swiglu(gate, 1.0)
        result = up * tl.where(silu > most, most, silu)
    elif ACTIVATION == "SwiGLU" and alpha is not None:
        result = up * gate / (1 + tl.exp(-tl.load(alpha + expert) * gate))
    else:
        tl.static_assert(ACTIVATION == "SwiGLU", "this activation has no device code")
        result = quick_swiglu(gate, up) if FOR_FP8 else swiglu(gate, up)
    return result
