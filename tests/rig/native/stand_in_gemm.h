// A plain batched GEMM in place of FlashInfer's Blackwell cubins, which have no source.
// Every layout here is our belief about those cubins; docs/rig.md lists the beliefs.
#pragma once
#include <cstdint>

// Of MXFP8 and NVFP4 scales, numbered as the releases' SfLayout.
enum class ScaleLayout { kLinear = 0, k8x4 = 1, k128x4 = 3 };

enum class GemmActivation { kNone, kSwiglu, kGeglu, kRelu2, kSwigluStep };

struct StandInGemm {
  int weight_rows;    // per expert
  int depth;          // the contracted dimension
  int tokens;
  int max_tiles;
  int tile_rows;      // permuted token rows per tile
  int shuffle_group;  // 0, or the size of the groups in which weight rows are shuffled
  int depth_block;    // 0, or the block width of BlockMajorK weights
  int scale_group;    // 0, or the values per scale: 32 for MXFP8 and MXFP4, 16 for NVFP4
  bool block_scaled;
  GemmActivation activation;
  bool fp4_weights;
  int input_bits;         // 4, 8, or 16 for bf16, which has no scales
  bool quantized_output;  // in the format of the input, not bf16
  ScaleLayout input_scale_layout;
  ScaleLayout output_scale_layout;

  void const* weights;
  void const* weight_scales;
  void const* input;
  void const* input_scales;
  void const* token_scales;     // optional: fp32 beside channel scales, otherwise bf16
  float const* channel_scales;  // optional, in the order of the stored rows
  float const* output_scalars;
  float const* gate_scalars;
  float const* bias;  // optional, like the next three, and in the order of the stored rows
  float const* alpha;
  float const* beta;
  float const* limit;
  void* output;
  void* output_scales;

  // Written by the release's routing kernels.
  int32_t const* row_to_token;  // null for the second GEMM, whose input is already permuted
  int32_t const* padded_rows;
  int32_t const* tile_to_expert;
  int32_t const* tile_to_row_limit;
  int32_t const* used_tiles;

  int halves() const { return activation == GemmActivation::kNone || activation == GemmActivation::kRelu2 ? 1 : 2; }
};

int launch_stand_in_gemm(StandInGemm const& gemm, void* stream);

template <class Dtype>
int scale_group_for(Dtype weights) {
  return weights == Dtype::MxE4m3 || weights == Dtype::MxE2m1 ? 32 : weights == Dtype::E2m1 ? 16 : 0;
}

template <class Dtype>
int bits_of(Dtype type) {
  return type == Dtype::Bfloat16 ? 16 : type == Dtype::E2m1 || type == Dtype::MxE2m1 ? 4 : 8;
}

// The releases number SwiGlu 0, GeGlu 1 and SwiGluStep 4 among the gated ones, and Relu2 2 among the others.
inline GemmActivation activation_for(bool fused, int gated, int eltwise) {
  if (fused && gated == 4) return GemmActivation::kSwigluStep;
  if (fused) return gated == 1 ? GemmActivation::kGeglu : GemmActivation::kSwiglu;
  return eltwise == 2 ? GemmActivation::kRelu2 : GemmActivation::kNone;
}

inline int shuffle_group_for(bool shuffled, int epilogue_tile) {
  return !shuffled ? 0 : epilogue_tile % 128 == 0 ? 32 : 16;
}
