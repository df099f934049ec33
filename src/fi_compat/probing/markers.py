"""Yes-or-no facts about a build's behaviour, found by patterns in its source.

A marker needs evidence for either answer. When a build shows neither, it is left out: unknown.
"""

import ast
import re
from typing import NamedTuple

from fi_compat.probing.files import BuildFiles
from fi_compat.probing.python_api import PythonApi

_FILES = {
    "launcher": r"trtllm_fused_moe_kernel_launcher\.cu",
    "runner": r"trtllm_fused_moe_(routing_)?runner\.cu",
    "GEMM runner": r"trtllm_batched_gemm_runner\.cu",
    "activation kernel": r"trtllm_fused_moe_dev_kernel\.cu",
    "DeepSeek kernel": r"routing_deepseek\.cu|routingDeepSeek/",
    "softmax kernel": r"routing_renormalize\.cu|routingRenormalize/",
    "Llama 4 kernel": r"routing_llama4\.cu",
    "tiered kernel": r"routing_custom\w*\.cuh?",
    "tier table": r"RoutingCustomPolicy\.cuh",
    "top-k header": r"RoutingKernelTopK\.cuh",
    "Python core": r"fused_moe/core\.py",
    "autotuner": r"autotuner\.py",
    "JIT recipe": r"jit/fused_moe\.py",
    "CUTLASS binding": r"cutlass_backend/\w+_binding\.cu",
    "CUTLASS kernels": r"cutlass_fused_moe_kernels\.cuh",
    "CUTLASS GEMM launcher": r"moe_gemm_tma_ws_launcher\.inl",
    "mixed-input GEMM": r"_mixed_input_\.hpp",
    "mixed-input packing": r"fused_moe/(core|prepare)\.py",
    "block GEMM": r"fp8_blockscale_gemm_kernel\.cuh",
    "block GEMM's compiler": r"deep_gemm/(compiler|runtime)\.cuh",
}
_FUNCTIONS = {
    "block function": "trtllm_fp8_block_scale_moe",
    "block op": "trtllm_fp8_block_scale_moe_op",
    "per-tensor op": "trtllm_fp8_per_tensor_scale_moe_op",
}
_C_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_PYTHON_COMMENT = re.compile(r"#[^\n]*")


class Texts(dict[str, str]):
    """Each named part of the source on one line, without comments; empty where it is absent."""

    def __init__(self, build: BuildFiles, api: PythonApi) -> None:
        self.api = api
        for part, pattern in _FILES.items():
            pieces = [
                (_PYTHON_COMMENT if name.endswith(".py") else _C_COMMENT).sub("", text)
                for name, text in sorted(build.texts.items())
                if re.search(pattern, name)
            ]
            self[part] = " ".join(" ".join(pieces).split())
        for part, name in _FUNCTIONS.items():
            function = api.functions.get(name)
            self[part] = " ".join(ast.unparse(function).split()) if function else ""


class Clue(NamedTuple):
    answer: bool
    part: str
    pattern: str


def yes(part: str, pattern: str) -> Clue:
    return Clue(True, part, pattern)


def no(part: str, pattern: str) -> Clue:
    return Clue(False, part, pattern)


_DEEPSEEK = "RoutingMethodType::DeepSeekV3"
_ALWAYS_NVCC = r"kJitUseNvcc = \[\]\(\) \{ return true;"

# The first clue that matches decides.
MARKERS: dict[str, tuple[Clue, ...]] = {
    "fp32-logits-read-as-bf16": (
        yes("launcher", r"\(no groups\) only supports top_k=1\b"),
        no("launcher", r"\(no groups, Llama4\)"),
        yes("block function", r"n_group: int\b"),
        no("block function", r"n_group: (Optional\[int\]|int \| None)"),
    ),
    "logits-read-as-given": (yes("runner", "mDtypeInput"), no("runner", _DEEPSEEK)),
    "tile-argument-used": (
        yes("block function", r"tile_tokens_dim: int\b(?!.*deprecat)"),
        no("block function", "def "),
    ),
    "sm107-module": (yes("JIT recipe", "sm107"), no("JIT recipe", "fused_moe_trtllm_sm100")),
    "block-swiglu-terms": (
        yes("activation kernel", "gatedActClampLimitPtr"),
        no("activation kernel", "activationDeepSeekKernel"),
    ),
    "two-stage-top-k": (yes("top-k header", "topKBufferValue"), no("top-k header", "reduceTopK")),
    "bias-read-as-bf16": (no("runner", "mDtypeBias"), yes("runner", _DEEPSEEK)),
    "grouped-bias-rounded": (
        yes("DeepSeek kernel", r"static_cast<OutputT>\( ?loadScalar\(params.mPtrRoutingBias"),
        no("DeepSeek kernel", "mPtrRoutingBias"),
    ),
    "topk-group-ignored": (
        no("DeepSeek kernel", r"< params\.mNumLimitedGroups"),
        yes("DeepSeek kernel", "ii < MaxNumTopGroups"),
    ),
    "score-floor": (
        yes("DeepSeek kernel", r"invalidScoreFloat = -1\.F"),
        no("DeepSeek kernel", "(?i)infinity"),
    ),
    "ungrouped-unwritten-slots": (
        no("DeepSeek kernel", r"laneIdx >= params\.mTopK && laneIdx <"),
        yes("DeepSeek kernel", "smemInterTopScores"),
        no("DeepSeek kernel", "routingMainKernel"),
    ),
    "grouped-sigmoid-nan": (
        no("DeepSeek kernel", "mSumEpsilon"),
        yes("DeepSeek kernel", "/ redNorm"),
    ),
    "ungrouped-sigmoid-nan": (
        no("runner", _DEEPSEEK + r" && nGroup <= 1\)((?!else if).)*mSumEpsilon"),
        yes("runner", _DEEPSEEK),
    ),
    "sigmoid-cancellation": (
        yes("tier table", r"\) - biasVal"),
        no("tier table", "kNeedsRawScores = true"),
        no("softmax kernel", "routingRenormalize"),
    ),
    "minimax-scale-ignored": (
        yes("runner", r"mRouteScale = 1\.0f"),
        no("runner", "mRouteScale = routedScalingFactor"),
    ),
    "missing-tier-unreported": (
        no("tiered kernel", r"FLASHINFER_CHECK\( ?launched"),
        yes("tier table", "TierList"),
        no("softmax kernel", "routingRenormalize"),
    ),
    "duplicate-ids-dropped": (
        yes("tiered kernel", "smemKIdx"),
        no("softmax kernel", "routingRenormalize"),
    ),
    "replay-not-written": (
        no("tiered kernel", "mPtrRoutingReplayOut"),
        yes("tiered kernel", "routingCustom"),
        no("softmax kernel", "routingRenormalize"),
    ),
    "llama4-replay-not-written": (
        no("Llama 4 kernel", "mPtrRoutingReplayOut"),
        yes("tiered kernel", "routingCustom"),
        no("softmax kernel", "routingRenormalize"),
    ),
    "output-not-written": (
        no("block op", "if output is None"),
        yes("block op", r"topk_ids: Optional.* output = torch\.empty"),
        no("block op", "def "),
    ),
    "unfinalized-weights-mislabelled": (
        yes("launcher", r"args->top_k\}, (ew_dtype|expert_weights_dtype)\b"),
        no("launcher", "expert_weights"),
    ),
    "activation-type-needs-enum": (
        yes("per-tensor op", r"activation_type\.value"),
        no("per-tensor op", "def "),
    ),
    "per-tensor-weights-on-input": (no("runner", "token_scales"), yes("runner", _DEEPSEEK)),
    "llama4-weight-twice": (
        no("launcher", "mUseRoutingScalesOnInput ="),
        yes("launcher", "use_routing_scales_on_input"),
    ),
    "llama4-no-kernel": (
        yes("launcher", r"usePerTokenScalingGemm1 =[^;]*Llama4"),
        no("launcher", "use_routing_scales_on_input"),
    ),
    "per-channel-dynamic": (
        yes("runner", "invokePerTokenQuantization"),
        no("runner", _DEEPSEEK),
    ),
    "fp4-input-overflow": (
        yes("launcher", r"_vec_size = \(num_tokens \* hidden_size\)"),
        no("launcher", r"_vec_size = \(static_cast<int64_t>\(num_tokens\)"),
    ),
    "zero-block-nan": (
        no("activation kernel", r"fmaxf\([^;]*/ E4m3MaxVal"),
        yes("activation kernel", "/ E4m3MaxVal"),
    ),
    "activation-unset-slots": (
        no("activation kernel", r"scale1Arr\[tokenInCtaIdx\] = 0"),
        yes("activation kernel", r"scale1Arr\[NumTokensPerCta\]"),
        no("activation kernel", "activationDeepSeekKernel"),
    ),
    "int32-overflow": (
        yes("activation kernel", r"\bint const baseIdx"),
        no("activation kernel", "int64_t const baseIdx"),
    ),
    "route-map-overread": (
        no("launcher", r"\{max_num_padded_tokens \+ 1\}"),
        yes("launcher", r"token_idx = alloc_tensor\(\{max_num_padded_tokens\}"),
    ),
    "tuner-needs-logits": (
        yes("Python core", r"num_tokens = routing_logits\.shape\[0\]"),
        no("Python core", "choose_one"),
    ),
    "tuned-tile-not-found": (
        no("launcher", "resolveMoeTileAndConfig"),
        yes("autotuner", r"base_profile\[input_i\]\[dim_i\] = mapped_val"),
        no("autotuner", "_find_nearest_profile"),
    ),
    "tuner-leaves-valid-sizes-zero": (
        no("GEMM runner", r"Runner::isValidConfigIndex\(.*mValidK"),
        yes("GEMM runner", "mValidK"),
        no("GEMM runner", "mPassingConfigIndices"),
    ),
    "split-k-unfiltered": (
        no("GEMM runner", "mClusterDimZ"),
        yes("GEMM runner", "mPassingConfigIndices"),
    ),
    "static-tile-64-hangs": (
        no("GEMM runner", "mUseTmaOobOpt"),
        yes("GEMM runner", "mPassingConfigIndices"),
    ),
    "pdl-always-on": (yes("runner", "mUsePdl = true"), no("runner", "mUsePdl")),
    "pdl-on-sm107": (
        no("Python core", "_device_support_moe_pdl"),
        yes("JIT recipe", "sm107"),
        no("JIT recipe", "fused_moe_trtllm_sm100"),
    ),
    "tuner-cache-grows": (
        no("autotuner", r"lru_cache\(maxsize=\d+\) def _find_nearest_profile"),
        yes("Python core", "def _make_tuning_config"),
        no("Python core", "choose_one"),
    ),
    "cutlass-dead-expert": (
        yes("block GEMM", r"amax != InputType\(0\.f\) \? 448"),
        no("block GEMM", r"448\.f / [\w:]*max\("),
    ),
    "cutlass-unchecked-row": (
        no("CUTLASS kernels", "expanded_permuted_row < 0"),
        yes("CUTLASS kernels", "finalizeMoeRoutingKernel"),
    ),
    "cutlass-strides-ignored": (
        no("CUTLASS binding", r"CHECK_CONTIGUOUS\(input\)"),
        yes("CUTLASS binding", "runMoe"),
    ),
    "cutlass-null-scale": (
        no("CUTLASS binding", r"fc1_dequant[.\w()]* != nullptr"),
        yes("CUTLASS binding", "fc1_dequant"),
    ),
    "cutlass-terms-override": (
        no("CUTLASS binding", "base_activation_type == ActivationType::Swiglu &&"),
        yes("CUTLASS binding", "= ActivationType::SwigluBias"),
    ),
    "cutlass-idle-rank": (
        no("CUTLASS kernels", "padEmptyFp8BlockScale"),
        yes("CUTLASS kernels", "BlockScaleFC1"),
    ),
    "cutlass-nvcc-unchecked": (
        no("block GEMM's compiler", r"status = pclose\("),
        yes("block GEMM's compiler", _ALWAYS_NVCC),
        no("block GEMM's compiler", "kJitUseNvcc"),
    ),
    "cutlass-cache-race": (
        no("block GEMM's compiler", r"flock|FileLock"),
        yes("block GEMM's compiler", _ALWAYS_NVCC),
        no("block GEMM's compiler", "kJitUseNvcc"),
    ),
    "cutlass-pdl-without-waits": (
        no("JIT recipe", "CUTLASS_ENABLE_GDC_FOR_SM90"),
        yes("JIT recipe", "gen_cutlass_fused_moe_sm90_module"),
    ),
    "cutlass-dangling-reference": (
        yes("CUTLASS GEMM launcher", " ReturnType construct_if_true"),
        no("CUTLASS GEMM launcher", "construct_if_true"),
    ),
    "cutlass-tactic-misread": (
        yes("CUTLASS binding", "absolute_id2 = mGemm1TacticCount"),
        no("CUTLASS binding", "setRunnerProfiles"),
    ),
    "cutlass-descriptor-race": (
        yes("mixed-input GEMM", "tma_descriptor_replace_addr_in_global_mem"),
        no("mixed-input GEMM", "tensormaps_cp_fence_release"),
    ),
    "cutlass-scales-folded": (
        yes("mixed-input packing", "folded_m"),
        no("mixed-input packing", "def cutlass_fused_moe"),
    ),
    "cutlass-residuals-by-row": (
        yes("CUTLASS binding", r"fc1_token_scale\.size\(0\), routed_tokens"),
        no("CUTLASS binding", "runMoe"),
    ),
}


def read(texts: Texts) -> dict[str, bool]:
    answers = {"per-tensor-arity": _per_tensor_arity_differs(texts)}
    for name, clues in MARKERS.items():
        matching = (clue.answer for clue in clues if re.search(clue.pattern, texts[clue.part]))
        answers[name] = next(matching, None)
    return {name: answer for name, answer in answers.items() if answer is not None}


def _per_tensor_arity_differs(texts: Texts) -> bool | None:
    """Does Python hand the C++ function another number of arguments than it declares?"""
    name = "trtllm_fp8_per_tensor_scale_moe"
    declared = re.search(rf" {name}\(([^)]*)\) \{{", texts["launcher"])
    op = texts.api.functions.get(f"{name}_op")
    if not declared or not op:
        return None
    for node in ast.walk(op):
        match node:
            case ast.Call(func=ast.Attribute(attr=called), args=arguments) if called == name:
                if not any(isinstance(argument, ast.Starred) for argument in arguments):
                    return len(arguments) != declared[1].count(",") + 1
    return None
