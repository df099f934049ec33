// A plain batched GEMM in place of FlashInfer's Blackwell cubins, which have no source.
// Every layout here is our belief about those cubins; docs/rig.md lists the beliefs.
#pragma once
#include <cstdint>

// Of MXFP8 and NVFP4 scales, numbered as the releases' SfLayout.
enum class ScaleLayout { kLinear = 0, k8x4 = 1, k128x4 = 3 };

struct StandInGemm {
  int weight_rows;    // per expert
  int depth;          // the contracted dimension
  int tokens;
  int max_tiles;
  int tile_rows;      // permuted token rows per tile
  int shuffle_group;  // 0, or the size of the groups in which weight rows are shuffled
  int depth_block;    // 0, or the block width of BlockMajorK weights
  int scale_group;    // 0, or the values per scale: 32 for MXFP8, 16 for NVFP4
  bool block_scaled;
  bool fused_swiglu;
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
  void* output;
  void* output_scales;

  // Written by the release's routing kernels.
  int32_t const* row_to_token;  // null for the second GEMM, whose input is already permuted
  int32_t const* padded_rows;
  int32_t const* tile_to_expert;
  int32_t const* tile_to_row_limit;
  int32_t const* used_tiles;
};

int launch_stand_in_gemm(StandInGemm const& gemm, void* stream);

template <class Dtype>
int scale_group_for(Dtype weights) {
  return weights == Dtype::MxE4m3 ? 32 : weights == Dtype::E2m1 ? 16 : 0;
}

inline int shuffle_group_for(bool shuffled, int epilogue_tile) {
  return !shuffled ? 0 : epilogue_tile % 128 == 0 ? 32 : 16;
}
