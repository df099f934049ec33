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

// One logical weight row of `expert` times row `source` of the input.
__device__ float product(StandInGemm const& g, size_t expert, int row, size_t source) {
  size_t stored_row = row;
  if (g.shuffle_group) {
    int const within = row % g.shuffle_group, lanes = g.shuffle_group / 8;
    stored_row += within % lanes * 8 + within / lanes - within;
  }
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
  return total;
}

// One thread block computes 128 output columns of one permuted row.
__global__ void gemm_kernel(StandInGemm g, int columns) {
  size_t const row = blockIdx.x;
  int const tile = row / g.tile_rows, column = blockIdx.y * kBlock + threadIdx.x;
  if (tile >= *g.used_tiles || row >= g.tile_to_row_limit[tile] || column >= columns) return;

  int const expert = g.tile_to_expert[tile];
  size_t const source = g.row_to_token ? g.row_to_token[row] : row;
  float const token_scale =
      g.token_scales ? float(static_cast<__nv_bfloat16 const*>(g.token_scales)[source]) : 1.f;

  float value = token_scale * product(g, expert, g.fused_swiglu ? 2 * column : column, source);
  if (g.fused_swiglu) {
    float const gate =
        token_scale * g.gate_scalars[expert] * product(g, expert, 2 * column + 1, source);
    value *= gate / (1.f + expf(-gate));
  }
  if (!g.block_scaled && g.output_scalars) value *= g.output_scalars[expert];

  if (g.block_scaled && g.fp8_output) {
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
  if (g.fp8_output) {
    static_cast<__nv_fp8_e4m3*>(g.output)[row * columns + column] = __nv_fp8_e4m3(value);
  } else {
    static_cast<__nv_bfloat16*>(g.output)[row * columns + column] = __nv_bfloat16(value);
  }
}

}  // namespace

int launch_stand_in_gemm(StandInGemm const& gemm, void* stream) {
  int const columns = gemm.weight_rows / (gemm.fused_swiglu ? 2 : 1);
  dim3 const grid(gemm.max_tiles * gemm.tile_rows, (columns + kBlock - 1) / kBlock);
  gemm_kernel<<<grid, kBlock, 0, static_cast<cudaStream_t>(stream)>>>(gemm, columns);
  return cudaGetLastError();
}
