"""Defects in FlashInfer's choice of experts and their weights."""

from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import routing_methods
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects.calls import is_pre_routed
from fi_compat.versions.trtllm.remedies import Remedy

_SIGMOID_METHODS = "DeepSeekV3", "MiniMax2", "Sigmoid", "TopKSigmoid", "Llama4"


def _grouped(call: Call) -> bool:
    return call.native("DeepSeekV3") and call.spec.routing.grouped


def _ungrouped(call: Call) -> bool:
    return call.native("DeepSeekV3", "MiniMax2") and not call.spec.routing.grouped


def _two_stage(call: Call) -> bool:
    return call.native("Renormalize", "TopK") and call.spec.num_experts > 128


ROUTING = (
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
        symptom="at most eight experts numbered 384 or above are kept, and worse experts take the "
        "other places",
        remedy=Remedy.OUR_ROUTER_BY_DEFAULT,
        upstream=2744, evidence="hopper", effect=Effect.WRONG,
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
        "too-many-groups", "0.4.1", "0.5.0",
        trigger="DeepSeekV3 routing in more than eight groups, such as 384 experts in 12",
        symptom="the launcher accepts a long batch, and the kernel is reported to fault",
        remedy=Remedy.OUR_ROUTER,
        upstream=None, evidence="reported", effect=Effect.RAISES,
        spoils=lambda call: _grouped(call) and call.spec.routing.n_group > 8,
        marker="tile-argument-used",
    ),
    Defect(
        "score-floor", "0.4.1 to 0.6.1", "0.6.2",
        trigger="DeepSeekV3 routing where sigmoid plus bias falls below -1",
        symptom="unused GPU lanes score higher than real experts: wrong experts",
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
        symptom="the weight is computed as score minus bias, which loses precision",
        remedy=Remedy.OUR_ROUTER,
        upstream=3875, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: _ungrouped(call) and call.spec.routing.bias,
        marker="sigmoid-cancellation",
    ),
    Defect(
        "minimax-scale-ignored", "0.6.8 to 0.6.12", "0.6.13",
        trigger="MiniMax2 routing with a routed_scaling_factor",
        symptom="routed_scaling_factor is ignored",
        remedy=Remedy.OUR_ROUTER,
        upstream=3499, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("MiniMax2") and call.spec.routing.scale != 1,
        marker="minimax-scale-ignored",
    ),
    Defect(
        "scale-ignored", "all", None,
        trigger="a routed_scaling_factor with any method but DeepSeekV3, MiniMax2 and LogitBias",
        symptom="routed_scaling_factor is ignored",
        remedy=Remedy.OUR_SCALING,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: (
            call.native() and call.setup.method not in routing_methods.SCALED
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
            call.native()
            and not routing_methods.fits_a_tier(call.features, call.spec, call.setup.method)
        ),
        marker="missing-tier-unreported",
    ),
    Defect(
        "duplicate-ids-dropped", "from 0.6.8", None,
        trigger="a pre-routed row that names an expert twice, in a batch of up to 16 tokens",
        symptom="an expert that a row names twice is counted once",
        remedy=Remedy.MERGE_DUPLICATES,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=is_pre_routed, marker="duplicate-ids-dropped",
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
        symptom="the bias and the sigmoids are rounded, which changes experts and their weights",
        remedy=Remedy.OUR_ROUTER_BY_DEFAULT,
        upstream=3875, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.native("DeepSeekV3", "MiniMax2") and call.spec.routing.bias,
    ),
    Defect(
        "grouped-bias-rounded", "from 0.6.8", None,
        trigger="grouped DeepSeekV3 routing with an fp32 bias",
        symptom="the bias is rounded to bf16: the larger it is, the more tokens get wrong experts",
        remedy=Remedy.OUR_ROUTER_BY_DEFAULT,
        upstream=2803, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: _grouped(call) and call.spec.routing.bias,
        marker="grouped-bias-rounded",
    ),
    Defect(
        "sigmoid-through-tanh", "all", None,
        trigger="sigmoid routing of a token whose chosen logits are all below about -12",
        symptom="small routing weights lose precision, and very small ones become zero",
        remedy=Remedy.OUR_ROUTER_BY_DEFAULT,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.native(*_SIGMOID_METHODS),
    ),
)  # fmt: skip
