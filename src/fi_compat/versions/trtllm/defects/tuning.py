"""Defects of FlashInfer's autotuner."""

from fi_compat.features import Features
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import binaries
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects.calls import is_block, is_fp4, is_microscaled, is_pre_routed
from fi_compat.versions.trtllm.remedies import Remedy


def _has_pre_routed(features: Features) -> bool:
    return "trtllm_fp8_block_scale_routed_moe" in features.parameters


def _is_block_major(call: Call) -> bool:
    return is_block(call) and (call.spec if call.spec.drop_in else call.setup.kernel).layout.blocked


TUNING = (
    Defect(
        "block-major-not-tuned", "0.5.2 to 0.6.3", "0.6.4",
        trigger="autotuning block FP8 in BlockMajorK",
        symptom="every tactic is judged invalid, so nothing is tuned, and nothing says so",
        remedy=Remedy.ROW_MAJOR,
        upstream=None, evidence="launcher", effect=Effect.NONE,
        spoils=_is_block_major, marker="tuner-leaves-valid-sizes-zero",
    ),
    Defect(
        "tuner-needs-logits", "0.6.3 to 0.6.7.post3", "0.6.8",
        trigger="the pre-routed function inside autotune()",
        symptom="the tuner reads the absent logits: AttributeError",
        remedy=Remedy.NO_TUNING,
        upstream=2749, evidence="python", effect=Effect.RAISES,
        spoils=is_pre_routed, marker="tuner-needs-logits", provided=_has_pre_routed,
    ),
    Defect(
        "tuned-tile-not-found", "0.6.5", "0.6.6",
        trigger="after autotuning, some token counts that are not powers of two",
        symptom="the tuned tile size has no launcher: a C++ lookup fails",
        remedy=Remedy.NO_TUNING,
        upstream=2701, evidence="launcher", effect=Effect.RAISES,
        marker="tuned-tile-not-found",
    ),
    Defect(
        "split-k-tactics", "0.6.4 to 0.6.10.post1", "0.6.11",
        trigger="autotuning MXFP8 or NVFP4 (the kernel table has no split-K kernel for plain FP8)",
        symptom="a split-K tactic gives wrong values",
        remedy=Remedy.NO_TUNING,
        upstream=3227, evidence="source", effect=Effect.WRONG,
        spoils=is_microscaled, marker="split-k-unfiltered",
        provided=lambda features: binaries.are_from(features, "0.6.4", "0.7.0") is not False,
    ),
    Defect(
        "fp4-tuned-for-another-tile", "0.4.1", "0.5.0",
        trigger="autotuning NVFP4",
        symptom="tactics are chosen for the tuner's own tile size, then used with the caller's",
        remedy=Remedy.NO_TUNING,
        upstream=None, evidence="source", effect=Effect.RARE,
        spoils=is_fp4, marker="tile-argument-used",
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
