"""Defects that depend on a call's values, sizes or buffers."""

from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects.calls import is_block, is_fp4, is_pre_routed
from fi_compat.versions.trtllm.remedies import Remedy


def _replayed(call: Call) -> bool:
    return "routing_replay_out" in call.spec.options


DATA = (
    Defect(
        "zero-block-nan", "0.4.1 to 0.6.1", "0.6.2",
        trigger="128 intermediate values that are all zero: a zero token, a dead expert, padding",
        symptom="requantising divides 0 by 0: a row of NaN",
        remedy=Remedy.CLEAR_ZEROS,
        upstream=2238, evidence="hopper", effect=Effect.RARE,
        spoils=is_block, marker="zero-block-nan",
    ),
    Defect(
        "int32-overflow", "0.4.1 to 0.6.5", "0.6.6",
        trigger="the block kernel once tokens x top_k x 2 x intermediate size passes 2^31",
        symptom="an index overflows: a GPU fault",
        remedy=Remedy.CHUNK_BY_ROWS,
        upstream=2642, evidence="hopper", effect=Effect.RARE,
        spoils=is_block, marker="int32-overflow",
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
        symptom="strided tensors are read as if they were contiguous",
        remedy=Remedy.COPY_INPUT,
        upstream=None, evidence="hopper", effect=Effect.RARE,
    ),
    Defect(
        "output-not-written", "0.6.3 to 0.6.7.post3", "0.6.8",
        trigger="output= on the pre-routed function",
        symptom="`output` is never written",
        remedy=Remedy.COPY_OUTPUT,
        upstream=2703, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: is_pre_routed(call) and not is_fp4(call), marker="output-not-written",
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
        symptom="routing_replay_out is never written",
        remedy=Remedy.OUR_ROUTER,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native() and _replayed(call) and not call.spec.routing.grouped,
        marker="replay-not-written",
    ),
    Defect(
        "llama4-replay-not-written", "0.6.8 to 0.6.17", "0.6.18",
        trigger="routing_replay_out with Llama 4 routing",
        symptom="routing_replay_out is never written",
        remedy=Remedy.OUR_ROUTER,
        upstream=None, evidence="hopper", effect=Effect.WRONG,
        spoils=lambda call: call.native("Llama4") and _replayed(call),
        marker="llama4-replay-not-written",
    ),
    Defect(
        "activation-unset-slots", "0.5.3", "0.6.0",
        trigger="the block kernel, for tokens past the batch's end or on another rank",
        symptom="the activation kernel computes with unset values, and stores none of them",
        remedy=Remedy.NOT_NEEDED,
        upstream=2128, evidence="source", effect=Effect.NONE,
        spoils=is_block, marker="activation-unset-slots",
    ),
    Defect(
        "route-map-overread", "0.4.1 to 0.6.15.post1", "0.6.16",
        trigger="a route map that fills its allocation, at the end of the mapped memory",
        symptom="the GEMM reads one integer past the route map: rarely a GPU fault",
        remedy=Remedy.SPARE_ELEMENT,
        upstream=4237, evidence="source", effect=Effect.RARE,
        marker="route-map-overread",
    ),
    Defect(
        "tiny-scales", "all", None,
        trigger="live weight blocks with scales near 1e-8",
        symptom="the block GEMM is reported to lose accuracy",
        remedy=Remedy.AIM_SELF_CHECK,
        upstream=2356, evidence="reported", effect=Effect.RARE,
        spoils=is_block,
    ),
)  # fmt: skip
