"""Every known FlashInfer defect, one record each. Plans, reports and docs/defects.md read this."""

from collections.abc import Callable

from packaging.version import Version

from fi_compat.features import Features
from fi_compat.versions import kernels, methods, release_of
from fi_compat.versions.defect import Call, Defect, Effect
from fi_compat.versions.kernels import Kernel
from fi_compat.versions.remedies import Action, Remedy
from fi_compat.versions.silence import holds

_SIGMOID_METHODS = "DeepSeekV3", "MiniMax2", "Sigmoid", "TopKSigmoid", "Llama4"


def _uses(*among: Kernel) -> Callable[[Call], bool]:
    return lambda call: call.setup.kernel in among


_block, _per_tensor = _uses(kernels.BLOCK_FP8), _uses(kernels.PER_TENSOR_FP8)
_fp4, _mxfp8 = _uses(kernels.NVFP4), _uses(kernels.MXFP8)


def _microscaled(call: Call) -> bool:
    return _fp4(call) or _mxfp8(call) or "fp8_quantization_type" in call.spec.options


def _grouped(call: Call) -> bool:
    return call.native("DeepSeekV3") and call.spec.routing.grouped


def _ungrouped(call: Call) -> bool:
    return call.native("DeepSeekV3", "MiniMax2") and not call.spec.routing.grouped


def _two_stage(call: Call) -> bool:
    return call.native("Renormalize", "TopK") and call.spec.num_experts > 128


def _pre_routed(call: Call) -> bool:
    return call.setup.kind == "packed"


def _replayed(call: Call) -> bool:
    return "routing_replay_out" in call.spec.options


def _has_pre_routed(features: Features) -> bool:
    return "trtllm_fp8_block_scale_routed_moe" in features.parameters


def _before_split_k_was_mended(features: Features) -> bool:
    # The fix is in the closed GEMM binaries, so only the version shows it.
    release = release_of(features)
    return release is None or Version("0.6.4") <= release < Version("0.7.0")


_ROUTING = (
    Defect(
        "fp32-logits-read-as-bf16", "0.4.1, nightlies to 20251022", "0.5.0",
        trigger="any routing but DeepSeekV3",
        symptom="the launcher demands fp32 logits and the kernel reads them as bf16: wrong experts",
        remedy=Remedy.BF16_IN_FP32,
        upstream=1831, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.setup.logits == "bf16-in-fp32",
        marker="fp32-logits-read-as-bf16",
    ),
    Defect(
        "two-stage-top-k", "nightly 20251023 to 0.6.6", "0.6.7",
        trigger="softmax routing with over 128 experts and top_k below 10, as in Qwen3-Coder",
        symptom="unwritten candidates compete in the top-k: wrong experts or NaN",
        remedy=Remedy.OUR_ROUTER,
        upstream=2822, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _two_stage(call) and call.spec.routing.top_k < 10,
        marker="two-stage-top-k",
    ),
    Defect(
        "last-experts-capped", "nightly 20251023 to 0.6.6", "0.6.7",
        trigger="a token with nine or ten of its top ten at expert 384 or above, as in Qwen3-Next",
        symptom="only eight of those are kept, and the next best experts take the other places",
        remedy=Remedy.OUR_ROUTER_IF_FREE,
        upstream=2744, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: _two_stage(call) and call.spec.num_experts > 392,
        marker="two-stage-top-k",
    ),
    Defect(
        "bias-read-as-bf16", "0.4.1, 0.6.7 to 0.6.7.post3", "0.6.8",
        trigger="DeepSeekV3 routing with an fp32 bias",
        symptom="the bias is read as bf16: wrong experts",
        remedy=Remedy.OUR_ROUTER,
        upstream=2744, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("DeepSeekV3") and call.spec.routing.bias,
        marker="bias-read-as-bf16",
    ),
    Defect(
        "topk-group-ignored", "0.4.1 to 0.6.2", "0.6.3",
        trigger="DeepSeekV3 routing that keeps fewer than four groups",
        symptom="the best four groups are kept regardless: wrong experts",
        remedy=Remedy.OUR_ROUTER,
        upstream=2462, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _grouped(call) and call.spec.routing.topk_group < 4,
        marker="topk-group-ignored",
    ),
    Defect(
        "score-floor", "0.4.1 to 0.6.1", "0.6.2",
        trigger="DeepSeekV3 routing where sigmoid plus bias falls below -1",
        symptom="empty lanes outscore real experts: wrong experts",
        remedy=Remedy.OUR_ROUTER,
        upstream=2313, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.native("DeepSeekV3") and call.spec.routing.bias,
        marker="score-floor",
    ),
    Defect(
        "ungrouped-unwritten-slots", "nightly 20251023 to 0.6.2", "0.6.3",
        trigger="ungrouped DeepSeekV3 routing with over 128 experts and top_k below 8",
        symptom="the top-k reads shared memory that nothing wrote: wrong experts or a GPU fault",
        remedy=Remedy.OUR_ROUTER,
        upstream=2462, evidence="source", effect=Effect.WRONG,
        spoils=lambda call: _ungrouped(call) and call.setup.columns > 128 and call.setup.top_k < 8,
        marker="ungrouped-unwritten-slots",
    ),
    Defect(
        "grouped-sigmoid-nan", "0.4.1 to 0.6.16.post4", "0.6.17",
        trigger="grouped DeepSeekV3 routing where every chosen sigmoid underflows",
        symptom="the weights are 0/0: a row of NaN",
        remedy=Remedy.OUR_ROUTER,
        upstream=3946, evidence="hopper", effect=Effect.RARE,
        spoils=_grouped, marker="grouped-sigmoid-nan",
    ),
    Defect(
        "ungrouped-sigmoid-nan", "0.4.1 to 0.6.14", "0.6.15",
        trigger="ungrouped DeepSeekV3 routing where every chosen sigmoid underflows",
        symptom="the weights are 0/0: a row of NaN",
        remedy=Remedy.OUR_ROUTER,
        upstream=3803, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: _ungrouped(call) and call.native("DeepSeekV3"),
        marker="ungrouped-sigmoid-nan",
    ),
    Defect(
        "sigmoid-cancellation", "0.6.8 to 0.6.17", "0.6.18",
        trigger="ungrouped DeepSeekV3 or MiniMax2 routing with small sigmoids under a large bias",
        symptom="the weight is recovered as score minus bias and loses its digits",
        remedy=Remedy.OUR_ROUTER,
        upstream=3875, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: _ungrouped(call) and call.spec.routing.bias,
        marker="sigmoid-cancellation",
    ),
    Defect(
        "minimax-scale-ignored", "0.6.8 to 0.6.12", "0.6.13",
        trigger="MiniMax2 routing with a routed_scaling_factor",
        symptom="the factor is ignored",
        remedy=Remedy.OUR_ROUTER,
        upstream=3499, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("MiniMax2") and call.spec.routing.scale != 1,
        marker="minimax-scale-ignored",
    ),
    Defect(
        "scale-ignored", "all", None,
        trigger="a routed_scaling_factor with any method but DeepSeekV3, MiniMax2 and LogitBias",
        symptom="the factor is ignored",
        remedy=Remedy.OUR_SCALING,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: (
            call.native() and call.setup.method not in methods.SCALED
            and call.spec.routing.scale != 1
        ),
    ),
    Defect(
        "missing-tier-unreported", "0.6.8 to 0.6.15.post1", "0.6.16",
        trigger="a routing with no kernel compiled for its size, such as TopK of 512 experts",
        symptom="a log line, then the GEMMs read maps that nothing wrote: garbage or a GPU fault",
        remedy=Remedy.OUR_ROUTER,
        upstream=3840, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: (
            call.native() and not methods.fits_a_tier(call.features, call.spec, call.setup.method)
        ),
        marker="missing-tier-unreported",
    ),
    Defect(
        "duplicate-ids-dropped", "from 0.6.8", None,
        trigger="a pre-routed row that names an expert twice, in a batch of up to 16 tokens",
        symptom="one of the two is dropped",
        remedy=Remedy.MERGE_DUPLICATES,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=_pre_routed, marker="duplicate-ids-dropped",
    ),
    Defect(
        "null-bias", "all", None,
        trigger="DeepSeekV3 or MiniMax2 routing with routing_bias=None (from 0.6.8, if ungrouped)",
        symptom="a null pointer is read: a GPU fault",
        remedy=Remedy.ZERO_BIAS,
        upstream=None, evidence="hopper", effect=Effect.RAISES,
    ),
    Defect(
        "large-bias", "all", None,
        trigger="DeepSeekV3 or MiniMax2 routing with a bias beyond 1 in magnitude",
        symptom="rounding the bias and the sigmoids changes the choice and the weights outright",
        remedy=Remedy.OUR_ROUTER_IF_FREE,
        upstream=3875, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.native("DeepSeekV3", "MiniMax2") and call.spec.routing.bias,
    ),
    Defect(
        "grouped-bias-rounded", "from 0.6.8", None,
        trigger="grouped DeepSeekV3 routing with an fp32 bias",
        symptom="the bias is rounded to bf16, which gives more tokens wrong experts as it grows",
        remedy=Remedy.OUR_ROUTER_IF_FREE,
        upstream=2803, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _grouped(call) and call.spec.routing.bias,
        marker="grouped-bias-rounded",
    ),
    Defect(
        "sigmoid-through-tanh", "all", None,
        trigger="sigmoid routing of a token whose chosen logits are all below about -12",
        symptom="its weights lose their digits, and further down they are zero",
        remedy=Remedy.OUR_ROUTER_IF_FREE,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.native(*_SIGMOID_METHODS),
    ),
)  # fmt: skip

_PER_TENSOR = (
    Defect(
        "per-tensor-weights-on-input", "0.4.1 to 0.5.2", "0.5.3",
        trigger="the per-tensor kernel with any routing but Llama 4",
        symptom="the routing weights also scale the first GEMM's input",
        remedy=Remedy.BLOCK_KERNEL,
        upstream=2030, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _per_tensor(call) and not call.spec.routing.weight_on_input,
        marker="per-tensor-weights-on-input",
    ),
    Defect(
        "per-tensor-hidden-size", "0.4.1 to 0.5.2", "0.5.3",
        trigger="the per-tensor kernel with a hidden size that is not a multiple of 512",
        symptom="for some batch sizes no GEMM kernel fits: RuntimeError",
        remedy=Remedy.BLOCK_KERNEL,
        upstream=None, evidence="launcher", effect=Effect.RAISES,
        spoils=lambda call: _per_tensor(call) and call.spec.hidden % 512,
        # The kernel table is not shipped. This marker dates the table that was tried, 0.4.1's.
        marker="per-tensor-weights-on-input",
    ),
    Defect(
        "per-tensor-arity", "0.6.8", "0.6.8.post1",
        trigger="every per-tensor call",
        symptom="Python passes one argument too few: TypeError",
        remedy=Remedy.BLOCK_KERNEL,
        upstream=3094, evidence="python", effect=Effect.RAISES,
        spoils=_per_tensor, marker="per-tensor-arity",
    ),
    Defect(
        "activation-type-needs-enum", "0.6.3", "0.6.4",
        trigger="a per-tensor call with an integer activation_type, which is the default",
        symptom="AttributeError: 'int' object has no attribute 'value'",
        remedy=Remedy.ENUM_MEMBER,
        upstream=2507, evidence="hopper", effect=Effect.RAISES,
        spoils=_per_tensor,
        marker="activation-type-needs-enum",
    ),
    Defect(
        "llama4-weight-twice", "0.5.3 to 0.6.15.post1", "0.6.16",
        trigger="Llama 4 routing with use_routing_scales_on_input",
        symptom="the weight multiplies the expert's output as well as its input",
        remedy=Remedy.OUR_INPUT_WEIGHT,
        upstream=4180, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("Llama4"), marker="llama4-weight-twice",
    ),
    Defect(
        "llama4-no-kernel", "0.6.11, 0.6.11.post1", "0.6.11.post2",
        trigger="Llama 4 routing",
        symptom="the second GEMM's kernels are filtered out: RuntimeError",
        remedy=Remedy.OUR_INPUT_WEIGHT,
        upstream=3303, evidence="launcher", effect=Effect.RAISES,
        spoils=lambda call: call.native("Llama4"), marker="llama4-no-kernel",
    ),
)  # fmt: skip

_FP4 = (
    Defect(
        "fp4-logits-misread", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="the FP4 function with fp32 logits and any routing but DeepSeekV3",
        symptom="the launcher accepts them and the kernel reads them as bf16: wrong experts",
        remedy=Remedy.BF16_LOGITS,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _fp4(call) and call.native() and call.setup.logits == "bf16",
        provided=lambda features: not holds(features, "logits-read-as-given"),
    ),
    Defect(
        "fp4-hidden-size", "all", None,
        trigger="NVFP4 with a hidden size that is not a multiple of 256",
        symptom="an error, or on some builds before 0.7.7 wrong values",
        remedy=Remedy.PAD_HIDDEN,
        upstream=9333, evidence="reported", effect=Effect.WRONG,
        spoils=lambda call: _fp4(call) and call.spec.hidden % 256,
    ),
    Defect(
        "fp4-tiles-of-512", "0.4.1 to 0.6.4", "0.6.5",
        trigger="NVFP4 with a hidden size that is not a multiple of 512",
        symptom="for short batches no GEMM kernel fits: RuntimeError",
        remedy=Remedy.PAD_HIDDEN,
        upstream=None, evidence="launcher", effect=Effect.RAISES,
        spoils=lambda call: _fp4(call) and call.spec.hidden % 512, marker="fp4-tiles-of-512",
    ),
    Defect(
        "fp4-input-overflow", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="NVFP4 once tokens x hidden size passes 2^31",
        symptom="the launcher misjudges the input's scales: an error",
        remedy=Remedy.CHUNK_BY_INPUT,
        upstream=2853, evidence="source", effect=Effect.RARE,
        spoils=_fp4, marker="fp4-input-overflow",
    ),
)  # fmt: skip

_DATA = (
    Defect(
        "zero-block-nan", "0.4.1 to 0.6.1", "0.6.2",
        trigger="128 intermediate values that are all zero: a zero token, a dead expert, padding",
        symptom="requantising divides 0 by 0: a row of NaN",
        remedy=Remedy.CLEAR_ZEROS,
        upstream=2238, evidence="hopper", effect=Effect.RARE,
        spoils=_block, marker="zero-block-nan",
    ),
    Defect(
        "int32-overflow", "0.4.1 to 0.6.5", "0.6.6",
        trigger="the block kernel once tokens x top_k x 2 x intermediate size passes 2^31",
        symptom="an index overflows: a GPU fault",
        remedy=Remedy.CHUNK_BY_ROWS,
        upstream=2642, evidence="hopper", effect=Effect.RARE,
        spoils=_block, marker="int32-overflow",
    ),
    Defect(
        "grid-limit", "all", None,
        trigger="more than 65,535 tiles of 8 rows in one call",
        symptom="the GEMM's grid cannot be launched",
        remedy=Remedy.CHUNK_BY_TILES,
        upstream=None, evidence="source", effect=Effect.RARE,
    ),
    Defect(
        "no-tokens", "all", None,
        trigger="an empty batch",
        symptom="an error from the launcher",
        remedy=Remedy.SKIP_CALL,
        upstream=None, evidence="hopper", effect=Effect.RARE,
    ),
    Defect(
        "unchecked-strides", "all", None,
        trigger="logits, activations or scales that are not contiguous",
        symptom="they are read as if they were",
        remedy=Remedy.COPY_INPUT,
        upstream=None, evidence="hopper", effect=Effect.RARE,
    ),
    Defect(
        "output-not-written", "0.6.3 to 0.6.7.post3", "0.6.8",
        trigger="output= on the pre-routed function",
        symptom="the buffer is left as it was",
        remedy=Remedy.COPY_OUTPUT,
        upstream=2703, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _pre_routed(call) and not _fp4(call), marker="output-not-written",
    ),
    Defect(
        "unfinalized-weights-mislabelled", "0.6.8 to 0.6.15.post1", "0.6.16",
        trigger="do_finalize=False with fp32 logits",
        symptom="the returned weights are bf16 data in an fp32 tensor",
        remedy=Remedy.OUR_ROUTER,
        upstream=3925, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native() and "do_finalize" in call.spec.options,
        marker="unfinalized-weights-mislabelled",
    ),
    Defect(
        "replay-not-written", "0.6.8 to 0.6.12", "0.6.13",
        trigger="routing_replay_out with any routing but grouped DeepSeekV3",
        symptom="the buffer is left as it was",
        remedy=Remedy.OUR_ROUTER,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native() and _replayed(call) and not call.spec.routing.grouped,
        marker="replay-not-written",
    ),
    Defect(
        "llama4-replay-not-written", "0.6.8 to 0.6.17", "0.6.18",
        trigger="routing_replay_out with Llama 4 routing",
        symptom="the buffer is left as it was",
        remedy=Remedy.OUR_ROUTER,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("Llama4") and _replayed(call),
        marker="llama4-replay-not-written",
    ),
    Defect(
        "activation-unset-slots", "0.5.3", "0.6.0",
        trigger="the block kernel, for tokens past the batch's end or on another rank",
        symptom="the activation kernel computes with unset values; no effect on results is known",
        remedy=Remedy.NONE,
        upstream=2128, evidence="source", effect=Effect.NONE,
        spoils=_block, marker="activation-unset-slots",
    ),
    Defect(
        "route-map-overread", "0.4.1 to 0.6.15.post1", "0.6.16",
        trigger="any call, depending on where the allocator puts the route map",
        symptom="the GEMM reads one integer past it: rarely a GPU fault, never a wrong value",
        remedy=Remedy.NONE,
        upstream=4237, evidence="source", effect=Effect.NONE,
        marker="route-map-overread",
    ),
    Defect(
        "tiny-scales", "all", None,
        trigger="live weight blocks with scales near 1e-8",
        symptom="the block GEMM is reported to lose accuracy",
        remedy=Remedy.ASK_FOR_TRITON,
        upstream=2356, evidence="reported", effect=Effect.RARE,
        spoils=_block,
    ),
)  # fmt: skip

_TUNING = (
    Defect(
        "tuner-needs-logits", "0.6.3 to 0.6.7.post3", "0.6.8",
        trigger="the pre-routed function inside autotune()",
        symptom="the tuner reads the absent logits: AttributeError",
        remedy=Remedy.NO_TUNING,
        upstream=2749, evidence="python", effect=Effect.RAISES,
        spoils=_pre_routed, marker="tuner-needs-logits", provided=_has_pre_routed,
    ),
    Defect(
        "tuned-tile-not-found", "0.6.5", "0.6.6",
        trigger="after autotuning, some token counts that are not powers of two",
        symptom="the tuned tile size has no launcher: a C++ lookup fails",
        remedy=Remedy.NO_TUNING,
        upstream=2701, evidence="launcher", effect=Effect.NONE,
        marker="tuned-tile-not-found",
    ),
    Defect(
        "split-k-tactics", "0.6.4 to 0.6.10.post1", "0.6.11",
        trigger="autotuning MXFP8 or NVFP4 (the kernel table has no split-K kernel for plain FP8)",
        symptom="a split-K tactic gives wrong values",
        remedy=Remedy.NO_TUNING,
        upstream=3227, evidence="source", effect=Effect.RARE,
        spoils=_microscaled, marker="split-k-unfiltered", provided=_before_split_k_was_mended,
    ),
    Defect(
        "fp4-tuned-for-another-tile", "0.4.1", "0.5.0",
        trigger="autotuning NVFP4",
        symptom="tactics are chosen for the tuner's own tile size, then used with the caller's",
        remedy=Remedy.NO_TUNING,
        upstream=None, evidence="source", effect=Effect.RARE,
        spoils=_fp4, marker="tile-argument-used",
    ),
    Defect(
        "tuner-cache-grows", "0.6.8 to 0.6.14", "0.6.15",
        trigger="every call outside a CUDA graph",
        symptom="a key is added to an unbounded cache: host memory grows",
        remedy=Remedy.TRIM_CACHE,
        upstream=3687, evidence="python", effect=Effect.NONE,
        marker="tuner-cache-grows",
    ),
)  # fmt: skip

DEFECTS = {defect.id: defect for defect in (*_ROUTING, *_PER_TENSOR, *_FP4, *_DATA, *_TUNING)}


def affecting(call: Call, *actions: Action) -> list[Defect]:
    return [each for each in DEFECTS.values() if each.action in actions and each.affects(call)]
