// Reports a GEMM to `recording_driver.c`: the kernel that was chosen, and how the stand-in would
// have read its operands.
#pragma once
#include <sstream>

#include "stand_in_gemm.h"

extern "C" void rig_report(char const* json);
extern "C" void FlashInferSetCubinCallback(void (*fetch)(char const* path, char const* sha256));

template <class Config>
void report_gemm(Config const& config, StandInGemm const& gemm) {
  FlashInferSetCubinCallback([](char const*, char const*) {});  // No binary is ever loaded.
  std::ostringstream text;
  text << "{\"gemm\": {\"kernel\": \"" << config.mFunctionName << '"';
  auto const add = [&](char const* name, auto value) {
    text << ", \"" << name << "\": " << size_t(value);
  };
  auto const& options = config.mOptions;
  add("cluster", options.mClusterDimX);
  add("static_scheduler", options.mTileScheduler == decltype(options.mTileScheduler)::Static);
  add("halves", gemm.halves());
  add("masks_padding", options.mUseTmaOobOpt);
#define ADD(field) add(#field, gemm.field)
  ADD(weight_rows), ADD(depth), ADD(tokens), ADD(max_tiles), ADD(tile_rows), ADD(shuffle_group);
  ADD(depth_block), ADD(scale_group), ADD(block_scaled), ADD(activation), ADD(quantized_output);
  ADD(fp4_weights), ADD(input_bits), ADD(bias), ADD(limit);
  ADD(input_scale_layout), ADD(output_scale_layout), ADD(row_to_token);
  ADD(weights), ADD(weight_scales), ADD(input), ADD(input_scales), ADD(output), ADD(output_scales);
#undef ADD
  text << "}}";
  rig_report(text.str().c_str());
}
