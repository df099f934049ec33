// Compiles the release's own GEMM runner with only the cubin launch replaced, so that its real
// table of Blackwell kernels and their validity checks still decide what can run. At the
// launcher level the GEMM's own host code runs too, against `recording_driver.c`.
#include <cuda_runtime.h>

#include "flashinfer/exception.h"
#include "flashinfer/trtllm/batched_gemm/KernelRunner.h"
#include "flashinfer/trtllm/batched_gemm/trtllmGen_bmm_export/BatchedGemmInterface.h"
#include "report_gemm.h"
#include "stand_in_gemm.h"

namespace batchedGemm::batchedGemm {

// The option was renamed between releases; overload resolution finds the one that exists.
template <class Options>
auto is_shuffled(Options const& options) -> decltype(bool(options.mUseShuffledMatrixA)) {
  return options.mUseShuffledMatrixA;
}
template <class Options>
auto is_shuffled(Options const& options) -> decltype(bool(options.mUseShuffledMatrix)) {
  return options.mUseShuffledMatrix;
}

template <class Options>
auto eltwise_type(Options const& options, int) -> decltype(int(options.mEltwiseActType)) {
  return int(options.mEltwiseActType);
}
template <class Options>
int eltwise_type(Options const&, long) {
  return 0;
}

struct StandInInterface : BatchedGemmInterface {
  StandInInterface() {}

  template <class... Unused>
  int32_t runInitBeforeWorldSync(Unused&&...) const {
    return 0;
  }

  template <class... Rest>
  int32_t run(BatchedGemmConfig const& config, void* workspace, BatchedGemmData const& data,
              void* stream, Rest&&... rest) {
    auto const& options = config.mOptions;
    auto const& in = data.mInputBuffers;
    StandInGemm gemm{};
    gemm.weight_rows = data.mProblemDimensions.mM;
    gemm.depth = data.mProblemDimensions.mK;
    gemm.tokens = data.mProblemDimensions.mNumTokens;
    gemm.max_tiles = data.mProblemDimensions.mMaxNumCtasInTokenDim;
    gemm.tile_rows = options.mTileN;
    gemm.shuffle_group = shuffle_group_for(is_shuffled(options), options.mEpilogueTileM);
    gemm.depth_block = options.mLayoutA == gemm::MatrixLayout::BlockMajorK ? options.mBlockK : 0;
    gemm.block_scaled = options.mUseDeepSeekFp8;
    gemm.activation = activation_for(options.mFusedAct, int(options.mActType), eltwise_type(options, 0));
    gemm.fp4_weights = bits_of(options.mDtypeA) == 4;
    gemm.input_bits = bits_of(options.mDtypeB);
    gemm.scale_group = scale_group_for(options.mDtypeA);
    gemm.quantized_output = options.mDtypeC != trtllm::gen::Dtype::Bfloat16;
    gemm.input_scale_layout = ScaleLayout(options.mSfLayoutB);
    gemm.output_scale_layout = ScaleLayout(options.mSfLayoutC);
    gemm.weights = in.mPtrA;
    gemm.weight_scales = in.mPtrSfA;
    gemm.input = in.mPtrB;
    gemm.input_scales = in.mPtrSfB;
    gemm.token_scales = options.mUsePerTokenSfB ? in.mPtrPerTokenSfB : nullptr;
    gemm.output_scalars = in.mPtrScaleC;
    gemm.gate_scalars = in.mPtrScaleGate;
    // A binary that was built without a bias has no code to read one.
    if (options.mBiasType == gemm::BiasType::M) gemm.bias = static_cast<float const*>(in.mPtrBias);
    if (options.mFusedAct) {
      gemm.alpha = in.mPtrGatedActAlpha;
      gemm.beta = in.mPtrGatedActBeta;
      gemm.limit = in.mPtrClampLimit;
    }
    gemm.output = data.mOutputBuffers.mPtrC;
    gemm.output_scales = data.mOutputBuffers.mPtrSfC;
    gemm.row_to_token = in.mPtrRouteMap;
    gemm.padded_rows = in.mPtrTotalNumPaddedTokens;
    gemm.tile_to_expert = in.mPtrCtaIdxXyToBatchIdx;
    gemm.tile_to_row_limit = in.mPtrCtaIdxXyToMnLimit;
    gemm.used_tiles = in.mPtrNumNonExitingCtas;
#ifdef RECORDING_DRIVER
    report_gemm(config, gemm);
    return BatchedGemmInterface::run(config, workspace, data, stream, rest...);
#else
    return launch_stand_in_gemm(gemm, stream);
#endif
  }
};

}  // namespace batchedGemm::batchedGemm

#define BatchedGemmInterface StandInInterface
#include "trtllm_batched_gemm_runner.cu"
