// For releases whose kernel table is not published: the whole GEMM runner, with one configuration
// that is always valid. A missing Blackwell kernel goes unnoticed here.
#include "flashinfer/trtllm/batched_gemm/KernelRunner.h"
#include "stand_in_gemm.h"

namespace tensorrt_llm::kernels {

using Runner = TrtllmGenBatchedGemmRunner;
using Batches = std::vector<int32_t> const&;
namespace gen = batchedGemm::trtllm::gen;

Runner::TrtllmGenBatchedGemmRunner(TrtllmGenBatchedGemmRunnerOptions const& options)
    : mOptions(options), mPassingConfigIndices{0} {}

// Of the scales between the two GEMMs, as in every published table.
static gen::SfLayout layout_for(int tile_rows) {
  return tile_rows < 128 ? gen::SfLayout::R8c4 : gen::SfLayout::R128c4;
}

gen::SfLayout Runner::getSfLayoutB(int) const {
  return mOptions.routeAct ? gen::SfLayout::Linear : layout_for(mOptions.tileSize);
}

bool Runner::supportsPartition(int, int) const { return false; }

bool Runner::isValidConfigIndex(int, int, int, int, Batches, int, int, int) const { return true; }

size_t Runner::getWorkspaceSizeInBytes(int, int, int, Batches, int, int, int, int) const {
  return 0;
}

int64_t Runner::getDefaultValidConfigIndex(int, int, int, Batches, int, int, int) const {
  return 0;
}

std::vector<int64_t> Runner::getValidConfigIndices(int, int, int, Batches, int, int, int) const {
  return mPassingConfigIndices;
}

void Runner::run(int, int weight_rows, int depth, Batches, int tokens, int, int max_tiles,
                 void const* input, void const* input_scales, void const* weights,
                 void const* weight_scales, void const* token_scales, void const* channel_scales,
                 float const* output_scalars, float const* gate_scalars, float const* bias,
                 float const* alpha, float const* beta, float const* limit, void* output,
                 void* output_scales,
                 int const* row_to_token, int const* padded_rows, int const* tile_to_expert,
                 int const* tile_to_row_limit, int const* used_tiles, int const*, void*,
                 CUstream stream, int, int, bool, int, int, int,
                 TrtllmGenBatchedGemmPartition const&) {
  bool const blocked = mOptions.weightLayout == batchedGemm::gemm::MatrixLayout::BlockMajorK;
  StandInGemm const gemm{
      .weight_rows = weight_rows,
      .depth = depth,
      .tokens = tokens,
      .max_tiles = max_tiles,
      .tile_rows = mOptions.tileSize,
      .shuffle_group = shuffle_group_for(mOptions.useShuffledMatrix, mOptions.epilogueTileM),
      .depth_block = blocked ? 128 : 0,
      .scale_group = scale_group_for(mOptions.dtypeA),
      .block_scaled = mOptions.deepSeekFp8,
      .activation = activation_for(mOptions.fusedAct, int(mOptions.actType), int(mOptions.eltwiseActType)),
      .fp4_weights = bits_of(mOptions.dtypeA) == 4,
      .input_bits = bits_of(mOptions.dtypeB),
      .quantized_output = mOptions.dtypeC != gen::Dtype::Bfloat16,
      .input_scale_layout = ScaleLayout(getSfLayoutB(0)),
      .output_scale_layout = ScaleLayout(layout_for(mOptions.tileSize)),
      .weights = weights,
      .weight_scales = weight_scales,
      .input = input,
      .input_scales = input_scales,
      .token_scales = mOptions.deepSeekFp8 ? nullptr : token_scales,
      .channel_scales = static_cast<float const*>(channel_scales),
      .output_scalars = output_scalars,
      .gate_scalars = gate_scalars,
      // In every published table, only the microscaled kernels read a bias.
      .bias = scale_group_for(mOptions.dtypeA) ? bias : nullptr,
      .alpha = alpha,
      .beta = beta,
      .limit = limit,
      .output = output,
      .output_scales = output_scales,
      .row_to_token = row_to_token,
      .padded_rows = padded_rows,
      .tile_to_expert = tile_to_expert,
      .tile_to_row_limit = tile_to_row_limit,
      .used_tiles = used_tiles,
  };
  FLASHINFER_CHECK(launch_stand_in_gemm(gemm, stream) == 0, "the stand-in GEMM did not launch");
}

}  // namespace tensorrt_llm::kernels
