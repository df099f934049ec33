"""Every known FlashInfer defect, one record each. Plans, reports and docs/defects.md read this."""

from packaging.version import Version

from fi_compat.features import Features
from fi_compat.versions import methods, release_of
from fi_compat.versions.defect import Action, Call, Defect, Effect

_OUTSIDE = "our router selects the experts"
_AS_BLOCK = "the block kernel runs these weights, with each block given its tensor's scale"
_UNTUNED = "the call is kept out of autotuning"
_PADDED = "the hidden size is padded with zeros; a drop-in call is refused"
_SIGMOID_METHODS = "DeepSeekV3", "MiniMax2", "Sigmoid", "TopKSigmoid", "Llama4"


def _block(call: Call) -> bool:
    return call.route.kernel == "block"


def _per_tensor(call: Call) -> bool:
    return call.route.kernel == "per-tensor"


def _fp4(call: Call) -> bool:
    return call.route.kernel == "nvfp4"


def _microscaled(call: Call) -> bool:
    return call.route.kernel in ("mxfp8", "nvfp4") or "fp8_quantization_type" in call.spec.options


def _grouped(call: Call) -> bool:
    return call.native("DeepSeekV3") and call.spec.routing.grouped


def _ungrouped(call: Call) -> bool:
    return call.native("DeepSeekV3", "MiniMax2") and not call.spec.routing.grouped


def _two_stage(call: Call) -> bool:
    return call.native("Renormalize", "TopK") and call.spec.num_experts > 128


def _pre_routed(call: Call) -> bool:
    return call.route.kind == "packed"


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
        remedy="bf16 logits are packed into the front of an fp32 buffer",
        upstream=1831, evidence="hopper", action=Action.MEND, effect=Effect.WRONG,
        spoils=lambda call: call.route.logits == "bf16-in-fp32",
        marker="fp32-logits-read-as-bf16",
    ),
    Defect(
        "two-stage-top-k", "nightly 20251023 to 0.6.6", "0.6.7",
        trigger="softmax routing with over 128 experts and top_k below 10, as in Qwen3-Coder",
        symptom="unwritten candidates compete in the top-k: wrong experts or NaN",
        remedy=_OUTSIDE,
        upstream=2822, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: _two_stage(call) and call.spec.routing.top_k < 10,
        marker="two-stage-top-k",
    ),
    Defect(
        "last-experts-capped", "nightly 20251023 to 0.6.6", "0.6.7",
        trigger="a token with nine or ten of its top ten at expert 384 or above, as in Qwen3-Next",
        symptom="only eight of those are kept, and the next best experts take the other places",
        remedy='none by default; routing="external" avoids it',
        upstream=2744, evidence="hopper", action=Action.WARN, effect=Effect.RARE,
        spoils=lambda call: _two_stage(call) and call.spec.num_experts > 392,
        marker="two-stage-top-k",
    ),
    Defect(
        "bias-read-as-bf16", "0.4.1, 0.6.7 to 0.6.7.post3", "0.6.8",
        trigger="DeepSeekV3 routing with an fp32 bias",
        symptom="the bias is read as bf16: wrong experts",
        remedy=_OUTSIDE,
        upstream=2744, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native("DeepSeekV3") and call.spec.routing.bias,
        marker="bias-read-as-bf16",
    ),
    Defect(
        "topk-group-ignored", "0.4.1 to 0.6.2", "0.6.3",
        trigger="DeepSeekV3 routing that keeps fewer than four groups",
        symptom="the best four groups are kept regardless: wrong experts",
        remedy=_OUTSIDE,
        upstream=2462, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: _grouped(call) and call.spec.routing.topk_group < 4,
        marker="topk-group-ignored",
    ),
    Defect(
        "score-floor", "0.4.1 to 0.6.1", "0.6.2",
        trigger="DeepSeekV3 routing where sigmoid plus bias falls below -1",
        symptom="empty lanes outscore real experts: wrong experts",
        remedy=_OUTSIDE,
        upstream=2313, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.RARE,
        spoils=lambda call: call.native("DeepSeekV3") and call.spec.routing.bias,
        marker="score-floor",
    ),
    Defect(
        "ungrouped-unwritten-slots", "nightly 20251023 to 0.6.2", "0.6.3",
        trigger="ungrouped DeepSeekV3 routing with over 128 experts and top_k below 8",
        symptom="the top-k reads shared memory that nothing wrote: wrong experts or a GPU fault",
        remedy=_OUTSIDE,
        upstream=2462, evidence="source", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: _ungrouped(call) and call.route.columns > 128 and call.route.top_k < 8,
        marker="ungrouped-unwritten-slots",
    ),
    Defect(
        "grouped-sigmoid-nan", "0.4.1 to 0.6.16.post4", "0.6.17",
        trigger="grouped DeepSeekV3 routing where every chosen sigmoid underflows",
        symptom="the weights are 0/0: a row of NaN",
        remedy=_OUTSIDE,
        upstream=3946, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.RARE,
        spoils=_grouped, marker="grouped-sigmoid-nan",
    ),
    Defect(
        "ungrouped-sigmoid-nan", "0.4.1 to 0.6.14", "0.6.15",
        trigger="ungrouped DeepSeekV3 routing where every chosen sigmoid underflows",
        symptom="the weights are 0/0: a row of NaN",
        remedy=_OUTSIDE,
        upstream=3803, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.RARE,
        spoils=lambda call: _ungrouped(call) and call.native("DeepSeekV3"),
        marker="ungrouped-sigmoid-nan",
    ),
    Defect(
        "sigmoid-cancellation", "0.6.8 to 0.6.17", "0.6.18",
        trigger="ungrouped DeepSeekV3 or MiniMax2 routing with small sigmoids under a large bias",
        symptom="the weight is recovered as score minus bias and loses its digits",
        remedy=_OUTSIDE,
        upstream=3875, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.RARE,
        spoils=lambda call: _ungrouped(call) and call.spec.routing.bias,
        marker="sigmoid-cancellation",
    ),
    Defect(
        "minimax-scale-ignored", "0.6.8 to 0.6.12", "0.6.13",
        trigger="MiniMax2 routing with a routed_scaling_factor",
        symptom="the factor is ignored",
        remedy=_OUTSIDE,
        upstream=3499, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native("MiniMax2") and call.spec.routing.scale != 1,
        marker="minimax-scale-ignored",
    ),
    Defect(
        "scale-ignored", "all", None,
        trigger="a routed_scaling_factor with any method but DeepSeekV3, MiniMax2 and LogitBias",
        symptom="the factor is ignored",
        remedy="our router selects the experts and scales their weights",
        upstream=None, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: (
            call.native() and call.route.method not in methods.SCALED
            and call.spec.routing.scale != 1
        ),
    ),
    Defect(
        "missing-tier-unreported", "0.6.8 to 0.6.15.post1", "0.6.16",
        trigger="a routing with no kernel compiled for its size, such as TopK of 512 experts",
        symptom="a log line, then the GEMMs read maps that nothing wrote: garbage or a GPU fault",
        remedy=_OUTSIDE,
        upstream=3840, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: (
            call.native() and not methods.fits_a_tier(call.features, call.spec, call.route.method)
        ),
        marker="missing-tier-unreported",
    ),
    Defect(
        "duplicate-ids-dropped", "from 0.6.8", None,
        trigger="a pre-routed row that names an expert twice, in a batch of up to 16 tokens",
        symptom="one of the two is dropped",
        remedy="duplicates are merged before the call",
        upstream=None, evidence="hopper", action=Action.ROUTINE, effect=Effect.RARE,
        spoils=_pre_routed, marker="duplicate-ids-dropped",
    ),
    Defect(
        "null-bias", "all", None,
        trigger="DeepSeekV3 or MiniMax2 routing with routing_bias=None (from 0.6.8, if ungrouped)",
        symptom="a null pointer is read: a GPU fault",
        remedy="a bias of zeros is passed",
        upstream=None, evidence="hopper", action=Action.ROUTINE, effect=Effect.RAISES,
    ),
    Defect(
        "large-bias", "all", None,
        trigger="DeepSeekV3 or MiniMax2 routing with a bias beyond 1 in magnitude",
        symptom="rounding the bias and the sigmoids changes the choice and the weights outright",
        remedy=_OUTSIDE,
        upstream=3875, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native("DeepSeekV3", "MiniMax2") and call.spec.large_bias,
    ),
    Defect(
        "grouped-bias-rounded", "from 0.6.8", None,
        trigger="grouped DeepSeekV3 routing with an fp32 bias",
        symptom="the bias is rounded to bf16, which can change a near-tied choice",
        remedy='none by default; routing="external" keeps fp32',
        upstream=2803, evidence="hopper", action=Action.NOTE, effect=Effect.RARE,
        spoils=lambda call: _grouped(call) and call.spec.routing.bias,
        marker="grouped-bias-rounded",
    ),
    Defect(
        "sigmoid-through-tanh", "all", None,
        trigger="sigmoid routing of a token whose chosen logits are all below about -12",
        symptom="its weights lose their digits, and further down they are zero",
        remedy='none by default; routing="external" keeps them',
        upstream=None, evidence="hopper", action=Action.NOTE, effect=Effect.RARE,
        spoils=lambda call: call.native(*_SIGMOID_METHODS),
    ),
)  # fmt: skip

_PER_TENSOR = (
    Defect(
        "per-tensor-weights-on-input", "0.4.1 to 0.5.2", "0.5.3",
        trigger="the per-tensor kernel with any routing but Llama 4",
        symptom="the routing weights also scale the first GEMM's input",
        remedy=_AS_BLOCK,
        upstream=2030, evidence="hopper", action=Action.AVOID_KERNEL, effect=Effect.WRONG,
        spoils=lambda call: _per_tensor(call) and not call.spec.routing.weight_on_input,
        marker="per-tensor-weights-on-input",
    ),
    Defect(
        "per-tensor-hidden-size", "0.4.1 to 0.5.2", "0.5.3",
        trigger="the per-tensor kernel with a hidden size that is not a multiple of 512",
        symptom="for some batch sizes no GEMM kernel fits: RuntimeError",
        remedy=_AS_BLOCK,
        upstream=None, evidence="launcher", action=Action.AVOID_KERNEL, effect=Effect.RAISES,
        spoils=lambda call: _per_tensor(call) and call.spec.hidden % 512,
        # The kernel table is not shipped. This marker dates the table that was tried, 0.4.1's.
        marker="per-tensor-weights-on-input",
    ),
    Defect(
        "per-tensor-arity", "0.6.8", "0.6.8.post1",
        trigger="every per-tensor call",
        symptom="Python passes one argument too few: TypeError",
        remedy=_AS_BLOCK,
        upstream=3094, evidence="python", action=Action.AVOID_KERNEL, effect=Effect.RAISES,
        spoils=_per_tensor, marker="per-tensor-arity",
    ),
    Defect(
        "activation-type-needs-enum", "0.6.3", "0.6.4",
        trigger="a per-tensor call with an integer activation_type, which is the default",
        symptom="AttributeError: 'int' object has no attribute 'value'",
        remedy="the enum member is passed",
        upstream=2507, evidence="hopper", action=Action.MEND, effect=Effect.RAISES,
        spoils=_per_tensor,
        marker="activation-type-needs-enum",
    ),
    Defect(
        "llama4-weight-twice", "0.5.3 to 0.6.15.post1", "0.6.16",
        trigger="Llama 4 routing with use_routing_scales_on_input",
        symptom="the weight multiplies the expert's output as well as its input",
        remedy="our router selects the expert and scales its input",
        upstream=4180, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native("Llama4"), marker="llama4-weight-twice",
    ),
    Defect(
        "llama4-no-kernel", "0.6.11, 0.6.11.post1", "0.6.11.post2",
        trigger="Llama 4 routing",
        symptom="the second GEMM's kernels are filtered out: RuntimeError",
        remedy="our router selects the expert and scales its input",
        upstream=3303, evidence="launcher", action=Action.ROUTE_OUTSIDE, effect=Effect.RAISES,
        spoils=lambda call: call.native("Llama4"), marker="llama4-no-kernel",
    ),
)  # fmt: skip

_FP4 = (
    Defect(
        "fp4-logits-misread", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="the FP4 function with fp32 logits and any routing but DeepSeekV3",
        symptom="the launcher accepts them and the kernel reads them as bf16: wrong experts",
        remedy="the logits are passed as bf16",
        upstream=None, evidence="hopper", action=Action.MEND, effect=Effect.WRONG,
        spoils=lambda call: _fp4(call) and call.native() and call.route.logits == "bf16",
        provided=lambda features: not features.markers.get("logits-read-as-given"),
    ),
    Defect(
        "fp4-hidden-size", "all", None,
        trigger="NVFP4 with a hidden size that is not a multiple of 256",
        symptom="an error, or on some builds before 0.7.7 wrong values",
        remedy=_PADDED,
        upstream=9333, evidence="reported", action=Action.MEND, effect=Effect.WRONG,
        spoils=lambda call: _fp4(call) and call.spec.hidden % 256,
    ),
    Defect(
        "fp4-tiles-of-512", "0.4.1 to 0.6.4", "0.6.5",
        trigger="NVFP4 with a hidden size that is not a multiple of 512",
        symptom="for short batches no GEMM kernel fits: RuntimeError",
        remedy=_PADDED,
        upstream=None, evidence="launcher", action=Action.MEND, effect=Effect.RAISES,
        spoils=lambda call: _fp4(call) and call.spec.hidden % 512, marker="fp4-tiles-of-512",
    ),
    Defect(
        "fp4-input-overflow", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="NVFP4 once tokens x hidden size passes 2^31",
        symptom="the launcher misjudges the input's scales: an error",
        remedy="long batches run in chunks",
        upstream=2853, evidence="source", action=Action.MEND, effect=Effect.RARE,
        spoils=_fp4, marker="fp4-input-overflow",
    ),
)  # fmt: skip

_DATA = (
    Defect(
        "zero-block-nan", "0.4.1 to 0.6.1", "0.6.2",
        trigger="128 intermediate values that are all zero: a zero token, a dead expert, padding",
        symptom="requantising divides 0 by 0: a row of NaN",
        remedy="zero tokens are cleared afterwards, and dead blocks are muted in `down` instead",
        upstream=2238, evidence="hopper", action=Action.MEND, effect=Effect.RARE,
        spoils=_block, marker="zero-block-nan",
    ),
    Defect(
        "int32-overflow", "0.4.1 to 0.6.5", "0.6.6",
        trigger="the block kernel once tokens x top_k x 2 x intermediate size passes 2^31",
        symptom="an index overflows: a GPU fault",
        remedy="long batches run in chunks",
        upstream=2642, evidence="hopper", action=Action.MEND, effect=Effect.RARE,
        spoils=_block, marker="int32-overflow",
    ),
    Defect(
        "grid-limit", "all", None,
        trigger="more than 65,535 tiles of 8 rows in one call",
        symptom="the GEMM's grid cannot be launched",
        remedy="long batches run in chunks",
        upstream=None, evidence="source", action=Action.ROUTINE, effect=Effect.RARE,
    ),
    Defect(
        "no-tokens", "all", None,
        trigger="an empty batch",
        symptom="an error from the launcher",
        remedy="FlashInfer is not called",
        upstream=None, evidence="hopper", action=Action.ROUTINE, effect=Effect.RARE,
    ),
    Defect(
        "unchecked-strides", "all", None,
        trigger="logits, activations or scales that are not contiguous",
        symptom="they are read as if they were",
        remedy="such tensors are copied first",
        upstream=None, evidence="hopper", action=Action.ROUTINE, effect=Effect.RARE,
    ),
    Defect(
        "output-not-written", "0.6.3 to 0.6.7.post3", "0.6.8",
        trigger="output= on the pre-routed function",
        symptom="the buffer is left as it was",
        remedy="the result is copied into it",
        upstream=2703, evidence="hopper", action=Action.MEND, effect=Effect.WRONG,
        spoils=lambda call: _pre_routed(call) and not _fp4(call), marker="output-not-written",
    ),
    Defect(
        "unfinalized-weights-mislabelled", "0.6.8 to 0.6.15.post1", "0.6.16",
        trigger="do_finalize=False with fp32 logits",
        symptom="the returned weights are bf16 data in an fp32 tensor",
        remedy=_OUTSIDE,
        upstream=3925, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native() and "do_finalize" in call.spec.options,
        marker="unfinalized-weights-mislabelled",
    ),
    Defect(
        "replay-not-written", "0.6.8 to 0.6.12", "0.6.13",
        trigger="routing_replay_out with any routing but grouped DeepSeekV3",
        symptom="the buffer is left as it was",
        remedy=_OUTSIDE,
        upstream=None, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native() and _replayed(call) and not call.spec.routing.grouped,
        marker="replay-not-written",
    ),
    Defect(
        "llama4-replay-not-written", "0.6.8 to 0.6.17", "0.6.18",
        trigger="routing_replay_out with Llama 4 routing",
        symptom="the buffer is left as it was",
        remedy=_OUTSIDE,
        upstream=None, evidence="hopper", action=Action.ROUTE_OUTSIDE, effect=Effect.WRONG,
        spoils=lambda call: call.native("Llama4") and _replayed(call),
        marker="llama4-replay-not-written",
    ),
    Defect(
        "activation-unset-slots", "0.5.3", "0.6.0",
        trigger="the block kernel, for tokens past the batch's end or on another rank",
        symptom="the activation kernel computes with unset values; no effect on results is known",
        remedy="none",
        upstream=2128, evidence="source", action=Action.WARN, effect=Effect.NONE,
        spoils=_block, marker="activation-unset-slots",
    ),
    Defect(
        "route-map-overread", "0.4.1 to 0.6.15.post1", "0.6.16",
        trigger="any call, depending on where the allocator puts the route map",
        symptom="the GEMM reads one integer past it: rarely a GPU fault, never a wrong value",
        remedy="none",
        upstream=4237, evidence="source", action=Action.WARN, effect=Effect.NONE,
        marker="route-map-overread",
    ),
    Defect(
        "tiny-scales", "all", None,
        trigger="live weight blocks with scales near 1e-8",
        symptom="the block GEMM is reported to lose accuracy",
        remedy='none; backend="triton" is not affected',
        upstream=2356, evidence="reported", action=Action.WARN, effect=Effect.RARE,
        spoils=lambda call: _block(call) and call.spec.tiny_scales,
    ),
)  # fmt: skip

_TUNING = (
    Defect(
        "tuner-needs-logits", "0.6.3 to 0.6.7.post3", "0.6.8",
        trigger="the pre-routed function inside autotune()",
        symptom="the tuner reads the absent logits: AttributeError",
        remedy=_UNTUNED,
        upstream=2749, evidence="python", action=Action.MEND, effect=Effect.RAISES,
        spoils=_pre_routed, marker="tuner-needs-logits", provided=_has_pre_routed,
    ),
    Defect(
        "tuned-tile-not-found", "0.6.5", "0.6.6",
        trigger="after autotuning, some token counts that are not powers of two",
        symptom="the tuned tile size has no launcher: a C++ lookup fails",
        remedy=_UNTUNED,
        upstream=2701, evidence="launcher", action=Action.MEND, effect=Effect.NONE,
        marker="tuned-tile-not-found",
    ),
    Defect(
        "split-k-tactics", "0.6.4 to 0.6.10.post1", "0.6.11",
        trigger="autotuning MXFP8 or NVFP4 (the kernel table has no split-K kernel for plain FP8)",
        symptom="a split-K tactic gives wrong values",
        remedy=_UNTUNED,
        upstream=3227, evidence="source", action=Action.MEND, effect=Effect.RARE,
        spoils=_microscaled, marker="split-k-unfiltered", provided=_before_split_k_was_mended,
    ),
    Defect(
        "fp4-tuned-for-another-tile", "0.4.1", "0.5.0",
        trigger="autotuning NVFP4",
        symptom="tactics are chosen for the tuner's own tile size, then used with the caller's",
        remedy=_UNTUNED,
        upstream=None, evidence="source", action=Action.MEND, effect=Effect.RARE,
        spoils=_fp4, marker="tile-argument-used",
    ),
    Defect(
        "tuner-cache-grows", "0.6.8 to 0.6.14", "0.6.15",
        trigger="every call outside a CUDA graph",
        symptom="a key is added to an unbounded cache: host memory grows",
        remedy="that cache is emptied at intervals",
        upstream=3687, evidence="python", action=Action.MEND, effect=Effect.NONE,
        marker="tuner-cache-grows",
    ),
)  # fmt: skip

DEFECTS = {defect.id: defect for defect in (*_ROUTING, *_PER_TENSOR, *_FP4, *_DATA, *_TUNING)}
UNTUNED = frozenset(defect.id for defect in _TUNING if defect.remedy == _UNTUNED)


def affecting(call: Call, *actions: Action) -> list[Defect]:
    return [each for each in DEFECTS.values() if each.action in actions and each.affects(call)]
