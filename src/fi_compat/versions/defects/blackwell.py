"""Hangs and faults that only the closed GEMM binaries can show. None has been seen by us."""

from fi_compat.versions import binaries
from fi_compat.versions.defect import Defect, Effect
from fi_compat.versions.defects.calls import is_block, is_microscaled, is_nvfp4, is_per_tensor
from fi_compat.versions.remedies import Remedy

BLACKWELL = (
    Defect(
        "paired-ctas-hang", "0.6.8 to 0.6.14", "0.6.15",
        trigger="per-tensor FP8, MXFP8 or NVFP4 with many tokens per expert",
        symptom="a GEMM that runs in pairs of thread blocks is reported to hang now and then",
        remedy=Remedy.NONE,
        upstream=3279, evidence="reported", effect=Effect.HANGS,
        spoils=lambda call: is_per_tensor(call) or is_microscaled(call),
        provided=lambda features: binaries.are_from(features, "0.6.8", "0.6.15"),
    ),
    Defect(
        "static-tile-64-hangs", "0.4.1 to 0.7.7", "0.7.8",
        trigger="block FP8 or NVFP4 with tiles of 64 rows, in autotuning or on a very small layer",
        symptom="a GEMM can be chosen that later releases skip because it hangs",
        remedy=Remedy.NONE_UNLESS_TUNED,
        upstream=None, evidence="source", effect=Effect.NONE,
        spoils=lambda call: is_block(call) or is_nvfp4(call), marker="static-tile-64-hangs",
    ),
    Defect(
        "pdl-stall", "all", None,
        trigger="a long batch with programmatic dependent launch, while another stream is busy",
        symptom="the last kernel is reported to take the SMs that its producer needs, and to hang",
        remedy=Remedy.NO_PDL_WHEN_LONG,
        upstream=None, evidence="reported", effect=Effect.HANGS,
    ),
    Defect(
        "pdl-on-sm107", "0.6.16 to 0.6.17", "0.6.18",
        trigger="programmatic dependent launch on sm_107",
        symptom="a launch is reported to fail now and then, or to hang",
        remedy=Remedy.NO_PDL,
        upstream=4806, evidence="reported", effect=Effect.HANGS,
        spoils=lambda call: call.gpu and call.gpu.capability == (10, 7), marker="pdl-on-sm107",
        # 0.6.18 guards against it. Later releases have dropped the guard, and have new binaries.
        provided=lambda features: binaries.are_from(features, "0.6.15", "0.7.0") is not False,
    ),
    Defect(
        "short-intermediates", "all", None,
        trigger="the per-tensor kernel with a few tokens",
        symptom="buffers are under the 128 KiB that the GEMM may touch: rarely a GPU fault",
        remedy=Remedy.REPEAT_TOKENS,
        upstream=4319, evidence="launcher", effect=Effect.NONE,
        spoils=is_per_tensor,
    ),
    Defect(
        "binary-loaded-late", "all", None,
        trigger="the first batch with a new tile size, without flashinfer-cubin",
        symptom="a download stalls the call, and up to 0.7.4 its failure goes unchecked",
        remedy=Remedy.REACH_EVERY_TILE,
        upstream=5322, evidence="source", effect=Effect.NONE,
    ),
)  # fmt: skip
