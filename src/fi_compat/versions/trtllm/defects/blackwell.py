"""Defects that only the closed GEMM binaries can show. None has been seen by us."""

from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import binaries
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects.calls import (
    is_block,
    is_fp4,
    is_microscaled,
    is_nvfp4,
    is_per_tensor,
)
from fi_compat.versions.trtllm.remedies import Remedy


def _has_pairs(call: Call) -> bool:
    if call.setup.kernel.float_input:
        return binaries.are_from(call.features, "0", "0.6.12") is not True
    return is_per_tensor(call) or is_microscaled(call)


def _has_static_tile_64(call: Call) -> bool:
    """By the tables of kernels. Where that is not published, any format may."""
    is_listed = is_block(call) or is_nvfp4(call) or call.setup.kernel.float_input
    return is_listed or binaries.are_from(call.features, "0", "0.6.14") is not True


BLACKWELL = (
    Defect(
        "paired-ctas-hang", "0.6.8 to 0.6.14", "0.6.15",
        trigger="FP4 or MXFP8 with tiles of 16 rows or more, and per-tensor FP8 from 64",
        symptom="a GEMM that runs in pairs of thread blocks is reported to hang now and then",
        remedy=Remedy.UNPAIRED_TILES,
        upstream=3279, evidence="reported", effect=Effect.HANGS,
        spoils=_has_pairs,
        provided=lambda features: binaries.are_from(features, "0.6.8", "0.6.15") is not False,
    ),
    Defect(
        "paired-ctas-hang-on-sm103", "0.6.18, 0.6.18.post1", "0.7.0",
        trigger="FP4 on sm_103 with tiles of 16 rows or more",
        symptom="a GEMM that runs in pairs of thread blocks is reported to hang now and then",
        remedy=Remedy.UNPAIRED_TILES,
        upstream=4814, evidence="reported", effect=Effect.HANGS,
        spoils=lambda call: is_fp4(call) and call.gpu and call.gpu.capability == (10, 3),
        # One report, of a release candidate. 0.7.0 has new binaries, and no such report.
        provided=lambda features: binaries.are_from(features, "0.6.18", "0.7.0"),
    ),
    Defect(
        "static-tile-64-hangs", "0.4.1 to 0.7.7", "0.7.8",
        trigger="tiles of 64 rows, in autotuning or on a very small layer",
        symptom="a GEMM can be chosen that later releases skip because it hangs",
        remedy=Remedy.NO_TILE_64,
        upstream=None, evidence="source", effect=Effect.HANGS,
        spoils=_has_static_tile_64, marker="static-tile-64-hangs",
    ),
    Defect(
        "per-token-tile-192-nan", "0.6.16 to 0.6.17", "0.6.18",
        trigger="NVFP4 with per_token_scale, on a long batch",
        symptom="the GEMMs with tiles of 192 rows are reported to give NaN",
        remedy=Remedy.NO_TILE_192,
        upstream=4486, evidence="reported", effect=Effect.WRONG,
        spoils=lambda call: "per_token_scale" in call.spec.options,
        provided=lambda features: binaries.are_from(features, "0.6.16", "0.6.18") is not False,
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
        upstream=4319, evidence="launcher", effect=Effect.RARE,
        spoils=is_per_tensor,
    ),
    Defect(
        "binary-loaded-late", "all", None,
        trigger="the first batch with a new tile size, without flashinfer-cubin",
        symptom="a download stalls the call, and up to 0.7.4 its failure goes unchecked",
        remedy=Remedy.REACH_EVERY_TILE,
        upstream=5322, evidence="source", effect=Effect.RARE,
    ),
)  # fmt: skip
