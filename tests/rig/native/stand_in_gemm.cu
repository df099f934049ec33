#include <cuda_bf16.h>
#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include "stand_in_gemm.h"

namespace {

constexpr int kBlock = 128;
constexpr float kFp8Max = 448.f;

struct alignas(16) Sixteen {
  __nv_fp8_e4m3 values[16];
};

__device__ size_t scale_place(ScaleLayout layout, size_t row, int group, int groups) {
  if (layout == ScaleLayout::kLinear) return row * groups + group;
  int const height = layout == ScaleLayout::k8x4 ? 8 : 128;
  size_t const tile = row / height * ((groups + 3) / 4) + group / 4;
  int const within = height == 8 ? row % 8 : row % 32 * 4 + row % 128 / 32;
  return (tile * height + within) * 4 + group % 4;
}

__device__ float from_e4m3(uint8_t bits) {
  __nv_fp8_e4m3 value;
  value.__x = bits;
  return float(value);
}

__device__ float from_e2m1(int code) {
  int const size = code & 7;
  float const value = size < 4 ? 0.5f * size : size < 7 ? size - 2.f : 6.f;
  return code & 8 ? -value : value;
}

// The nearest code, and the even one of two.
__device__ int to_e2m1(float value) {
  int best = 0;
  for (int code = 1; code < 8; ++code) {
    float const middle = (from_e2m1(code - 1) + from_e2m1(code)) / 2;
    if (fabsf(value) > middle || (fabsf(value) == middle && code % 2 == 0)) best = code;
  }
  return value < 0 ? best + 8 : best;
}

__device__ float microscaled_product(StandInGemm const& g, size_t row, size_t source) {
  bool const fp4 = g.scale_group == 16;
  int const groups = g.depth / g.scale_group;
  auto const scale = [&](void const* scales, ScaleLayout layout, size_t row, int group) {
    uint8_t const bits = static_cast<uint8_t const*>(scales)[scale_place(layout, row, group, groups)];
    return fp4 ? from_e4m3(bits) : bits == 255 ? nanf("") : ldexpf(1.f, bits - 127);
  };
  auto const value = [&](void const* values, int bits, size_t row, int k) {
    size_t const at = row * g.depth + k;
    if (bits == 16) return float(static_cast<__nv_bfloat16 const*>(values)[at]);
    auto const* bytes = static_cast<uint8_t const*>(values);
    return bits == 4 ? from_e2m1(bytes[at / 2] >> at % 2 * 4 & 15) : from_e4m3(bytes[at]);
  };

  float total = 0;
  for (int group = 0; group < groups; ++group) {
    float part = 0;
    for (int k = group * g.scale_group; k < (group + 1) * g.scale_group; ++k) {
      part += value(g.weights, g.fp4_weights ? 4 : 8, row, k) * value(g.input, g.input_bits, source, k);
    }
    total += part * scale(g.weight_scales, ScaleLayout::k128x4, row, group) *
             (g.input_bits == 16 ? 1.f : scale(g.input_scales, g.input_scale_layout, source, group));
  }
  return total;
}

// The threads of a scale group are neighbours in one warp.
__device__ void store_microscaled(StandInGemm const& g, float value, size_t row, int column,
                                  int columns) {
  float largest = fabsf(value);
  for (int apart = 1; apart < g.scale_group; apart *= 2) {
    largest = fmaxf(largest, __shfl_xor_sync(~0u, largest, apart));
  }
  auto* const bytes = static_cast<uint8_t*>(g.output);
  uint8_t scale_bits;
  if (g.scale_group == 16) {
    scale_bits = __nv_fp8_e4m3(largest / 6).__x;
    float const scale = from_e4m3(scale_bits);
    int const code = to_e2m1(scale > 0 ? value / scale : 0);
    int const next = __shfl_xor_sync(~0u, code, 1);
    if (column % 2 == 0) bytes[(row * columns + column) / 2] = code | next << 4;
  } else {
    // As 0.6.13's machine code has it: the exponent alone, less 8. Values above 448 saturate.
    int const exponent = fmaxf(logbf(largest) - 8, -126.f);
    scale_bits = exponent + 127;
    bytes[row * columns + column] = __nv_fp8_e4m3(ldexpf(value, -exponent)).__x;
  }
  if (column % g.scale_group == 0) {
    int const group = column / g.scale_group, groups = columns / g.scale_group;
    static_cast<uint8_t*>(g.output_scales)[scale_place(g.output_scale_layout, row, group, groups)] =
        scale_bits;
  }
}

__device__ size_t stored(StandInGemm const& g, int row) {
  if (!g.shuffle_group) return row;
  int const within = row % g.shuffle_group, lanes = g.shuffle_group / 8;
  return row + within % lanes * 8 + within / lanes - within;
}

// One logical weight row of `expert` times row `source` of the input.
__device__ float product(StandInGemm const& g, size_t expert, int row, size_t source) {
  size_t const stored_row = stored(g, row);
  if (g.scale_group) return microscaled_product(g, expert * g.weight_rows + stored_row, source);
  auto const* weights = static_cast<char const*>(g.weights) + expert * g.weight_rows * g.depth;
  auto const* input = static_cast<char const*>(g.input) + source * g.depth;
  int const width = g.depth_block ? g.depth_block : g.depth;
  size_t const input_rows = g.row_to_token ? g.tokens : *g.padded_rows;

  float total = 0;
  for (int block = 0; block * kBlock < g.depth; ++block) {
    float part = 0;
    for (int k = block * kBlock; k < min(g.depth, (block + 1) * kBlock); k += 16) {
      size_t const at = (size_t(k / width) * g.weight_rows + stored_row) * width + k % width;
      Sixteen const w = *reinterpret_cast<Sixteen const*>(weights + at);
      Sixteen const x = *reinterpret_cast<Sixteen const*>(input + k);
      for (int i = 0; i < 16; ++i) part += float(w.values[i]) * float(x.values[i]);
    }
    if (g.block_scaled) {
      size_t const row_block = (expert * g.weight_rows + row) / kBlock;
      part *= static_cast<float const*>(g.weight_scales)[row_block * (g.depth / kBlock) + block];
      part *= static_cast<float const*>(g.input_scales)[block * input_rows + source];
    }
    total += part;
  }
  return g.channel_scales ? total * g.channel_scales[expert * g.weight_rows + stored_row] : total;
}

// One thread block computes 128 output columns of one permuted row.
__global__ void gemm_kernel(StandInGemm g, int columns) {
  size_t const row = blockIdx.x;
  int const tile = row / g.tile_rows, column = blockIdx.y * kBlock + threadIdx.x;
  if (tile >= *g.used_tiles || row >= g.tile_to_row_limit[tile] || column >= columns) return;

  int const expert = g.tile_to_expert[tile];
  size_t const source = g.row_to_token ? g.row_to_token[row] : row;
  float const token_scale =
      !g.token_scales    ? 1.f
      : g.channel_scales ? static_cast<float const*>(g.token_scales)[source]
                         : float(static_cast<__nv_bfloat16 const*>(g.token_scales)[source]);

  auto const sum = [&](int row) {
    float const bias = g.bias ? g.bias[size_t(expert) * g.weight_rows + stored(g, row)] : 0.f;
    return token_scale * product(g, expert, row, source) + bias;
  };
  auto const of_expert = [&](float const* values, float otherwise) {
    return values ? values[expert] : otherwise;
  };

  // As BatchedGemmInterface.h describes it: the bias, limit and beta come before any scalar.
  bool const gated = g.activation != GemmActivation::kNone && g.activation != GemmActivation::kRelu2;
  float value = sum(gated ? 2 * column : column);
  if (g.activation == GemmActivation::kSwigluStep) {
    float const scalar = of_expert(g.gate_scalars, 1.f), limit = of_expert(g.limit, 7.f / scalar);
    float const gate = sum(2 * column + 1) * scalar, silu = gate / (1.f + expf(-gate));
    value = value > limit ? limit : value < -limit ? -limit : value;
    value *= silu > limit * scalar ? limit * scalar : silu;
  } else if (gated) {
    float const limit = of_expert(g.limit, INFINITY), raw = sum(2 * column + 1);
    float const gate = (raw > limit ? limit : raw) * of_expert(g.gate_scalars, 1.f);
    float const z = of_expert(g.alpha, 1.f) * gate;
    float const share = g.activation == GemmActivation::kSwiglu
                            ? 1.f / (1.f + expf(-z))
                            : 0.5f + 0.5f * tanhf(0.7978845608f * (z + 0.044715f * z * z * z));
    value = value > limit ? limit : value < -limit ? -limit : value;
    value = (value + of_expert(g.beta, 0.f)) * gate * share;
  } else if (g.activation == GemmActivation::kRelu2) {
    value *= of_expert(g.gate_scalars, 1.f);
    value = value < 0 ? 0.f : value * value;
  }
  if (!g.block_scaled && g.output_scalars) value *= g.output_scalars[expert];

  if (g.scale_group && g.quantized_output) return store_microscaled(g, value, row, column, columns);
  if (g.block_scaled && g.quantized_output) {
    __shared__ float magnitudes[kBlock];
    magnitudes[threadIdx.x] = fabsf(value);
    __syncthreads();
    float largest = 1e-20f;
    for (float magnitude : magnitudes) largest = fmaxf(largest, magnitude);
    value *= kFp8Max / largest;
    if (threadIdx.x == 0) {
      static_cast<float*>(g.output_scales)[size_t(blockIdx.y) * *g.padded_rows + row] =
          largest / kFp8Max;
    }
  }
  if (g.quantized_output) {
    static_cast<__nv_fp8_e4m3*>(g.output)[row * columns + column] = __nv_fp8_e4m3(value);
  } else {
    static_cast<__nv_bfloat16*>(g.output)[row * columns + column] = __nv_bfloat16(value);
  }
}

}  // namespace

int launch_stand_in_gemm(StandInGemm const& gemm, void* stream) {
  int const columns = gemm.weight_rows / gemm.halves();
  dim3 const grid(gemm.max_tiles * gemm.tile_rows, (columns + kBlock - 1) / kBlock);
  gemm_kernel<<<grid, kBlock, 0, static_cast<cudaStream_t>(stream)>>>(gemm, columns);
  return cudaGetLastError();
}
