"""Every known defect of `cutlass_fused_moe`. A call that our own kernels run meets none of them."""

import enum
from collections.abc import Callable
from dataclasses import dataclass

from fi_compat.features import Features
from fi_compat.versions.cutlass.call import FUNCTION, Call
from fi_compat.versions.defect import DefectRecord, Effect


class Remedy(enum.Enum):
    """For a call that goes on to FlashInfer."""

    MERGE_DUPLICATES = "an expert's weights are summed into its first place, in one launch"
    RAISE_SCALES = "the first block scales are raised to at least 1e-10, in a copy"
    COPY = "tensors that are not contiguous are copied first; such weights are refused"
    CHECK_SCALES = "their count, type and shape are checked, and strided ones are copied"
    CHECK_TYPES = "the call is refused"
    SKIP_CALL = "FlashInfer is not called"
    SPARE_TOKEN = "a token of zeros is added, which chooses a local expert"
    NAME_NVCC = "the error says that nvcc is missing"
    CACHE_BY_RANK = "each rank gets its own TRTLLM_DG_CACHE_DIR, unless that is set"
    NO_PDL = "programmatic dependent launch is turned off, whatever enable_pdl says"
    LEAVE_OUT_TERMS = "the terms are left out, as 0.7.8 ignores them, with a warning"
    CHECK_LAYOUT = "scales that have another build's shape are refused"
    CHECK_RESIDUALS = "as many scales as there are local experts are refused"
    REFUSE = "the call is refused, and the plug-in has the engine take its next kernel"
    NOT_NEEDED = "none is needed"
    WARN_IF_ASKED = "none is possible; asking for repeatable sums gives a warning"
    UPGRADE = "none is possible; the call gives a warning"

    @property
    def text(self) -> str:
        return self.value


_NEED_PROOF = Remedy.REFUSE, Remedy.CHECK_LAYOUT, Remedy.CHECK_RESIDUALS, Remedy.UPGRADE


@dataclass(frozen=True, kw_only=True)
class Defect(DefectRecord):
    remedy: Remedy
    spoils: Callable[[Call], object] = lambda call: True

    def present_in(self, features: Features) -> bool | None:
        is_recorded = FUNCTION in features.parameters or not features.parameters
        return super().present_in(features) if is_recorded else None

    def affects(self, call: Call) -> bool:
        """Where the source does not say, a remedy is applied, but nothing is refused."""
        present = self.present_in(call.features)
        needs_proof = self.remedy in _NEED_PROOF
        return bool(present if needs_proof else present is not False) and bool(self.spoils(call))


def _is_block(call: Call) -> bool:
    return call.kind.gemm == "DeepGEMM"


def _is_mixed(call: Call) -> bool:
    return call.kind.gemm == "mixed input" and call.is_on_hopper


def _has_cutlass_gemms(call: Call) -> bool:
    return call.kind.gemm == "CUTLASS"


_DEFECTS = (
    Defect(
        "cutlass-dead-expert", "0.4.1 to 0.7.4", "0.7.6.post1",
        trigger="block FP8 with a nearly dead expert, whose scales are about 1e-22",
        symptom="448 / amax overflows: rows of NaN",
        remedy=Remedy.RAISE_SCALES,
        upstream=2595, evidence="hopper", effect=Effect.RARE,
        spoils=_is_block, marker="cutlass-dead-expert",
    ),
    Defect(
        "cutlass-repeated-ids", "all", None,
        trigger="an expert named twice in a row, above 256 tokens or with a top-k such as 10",
        symptom="the second choice reads a row that nothing chose for it: a wrong row",
        remedy=Remedy.MERGE_DUPLICATES,
        upstream=3011, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.top_k > 1,
    ),
    Defect(
        "cutlass-unchecked-row", "0.5.3 to 0.6.9", "0.6.10",
        trigger="the same, as padding tokens with NaN logits cause",
        symptom="that row's index is not checked: a GPU fault",
        remedy=Remedy.MERGE_DUPLICATES,
        upstream=2762, evidence="reported", effect=Effect.RARE,
        spoils=lambda call: call.top_k > 1, marker="cutlass-unchecked-row",
    ),
    Defect(
        "cutlass-strides-ignored", "0.4.1 to 0.7.4", "0.7.6.post1",
        trigger="input, ids, weights or output that are not contiguous",
        symptom="they are read as if they were: wrong rows. Later builds raise",
        remedy=Remedy.COPY,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        marker="cutlass-strides-ignored",
    ),
    Defect(
        "cutlass-unchecked-scales", "all", None,
        trigger="block scales that are strided, or not fp32",
        symptom="they are read as contiguous fp32: wrong rows",
        remedy=Remedy.CHECK_SCALES,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=_is_block,
    ),
    Defect(
        "cutlass-null-scale", "0.4.1", "0.5.0",
        trigger="per-tensor FP8 with None among quant_scales",
        symptom="a segmentation fault",
        remedy=Remedy.CHECK_SCALES,
        upstream=1961, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.kind.has_static_scales, marker="cutlass-null-scale",
    ),
    Defect(
        "cutlass-output-type", "all", None,
        trigger="block FP8 or unquantised weights, with an output_dtype that is not the input's",
        symptom="the output gets the bits of the input's type: wrong rows",
        remedy=Remedy.CHECK_TYPES,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=lambda call: call.kind.writes_input_type,
    ),
    Defect(
        "cutlass-terms-override", "0.5.0 to 0.6.12", "0.6.13",
        trigger="swiglu_alpha, swiglu_beta or swiglu_limit with another activation",
        symptom="SwiGLU runs in its place: wrong rows",
        remedy=Remedy.LEAVE_OUT_TERMS,
        upstream=3492, evidence="hopper", effect=Effect.RARE,
        marker="cutlass-terms-override",
        provided=lambda build: "activation_type" in build.parameters[FUNCTION],
    ),
    Defect(
        "cutlass-no-tokens", "all", None,
        trigger="an empty batch",
        symptom="an error from the launcher",
        remedy=Remedy.SKIP_CALL,
        upstream=None, evidence="hopper", effect=Effect.RARE,
    ),
    Defect(
        "cutlass-idle-rank", "0.4.1 to 0.7.4", "0.7.6.post1",
        trigger="block FP8 on a rank whose experts no token chose",
        symptom="the GEMMs get no row, and by the fix's account they need one",
        remedy=Remedy.SPARE_TOKEN,
        upstream=None, evidence="source", effect=Effect.RARE,
        spoils=lambda call: _is_block(call) and call.ep_size > 1, marker="cutlass-idle-rank",
    ),
    Defect(
        "cutlass-nvcc-unchecked", "0.5.0 to 0.7.6.post1", "0.7.7",
        trigger="block FP8 without nvcc, which it runs inside the call",
        symptom="an error that does not name the cause",
        remedy=Remedy.NAME_NVCC,
        upstream=None, evidence="hopper", effect=Effect.RARE,
        spoils=_is_block, marker="cutlass-nvcc-unchecked",
    ),
    Defect(
        "cutlass-cache-race", "0.5.0 and later", None,
        trigger="block FP8 on several ranks that compile into one cold cache",
        symptom='"invalid argument" at start-up',
        remedy=Remedy.CACHE_BY_RANK,
        upstream=4062, evidence="reported", effect=Effect.RARE,
        spoils=lambda call: _is_block(call) and call.tp_size * call.ep_size > 1,
        marker="cutlass-cache-race",
    ),
    Defect(
        "cutlass-pdl-without-waits", "0.4.1 to 0.6.7.post3", "0.6.8",
        trigger="programmatic dependent launch, which is the default",
        symptom="the GEMMs' waits are compiled out: faults at random",
        remedy=Remedy.NO_PDL,
        upstream=2913, evidence="reported", effect=Effect.RARE,
        spoils=_has_cutlass_gemms, marker="cutlass-pdl-without-waits",
    ),
    Defect(
        "cutlass-dangling-reference", "0.4.1 to 0.6.11.post3", "0.6.12",
        trigger="Blackwell's GEMMs, with some compilers",
        symptom="their launcher returns a reference to a temporary, which may crash the process",
        remedy=Remedy.UPGRADE,
        upstream=3332, evidence="reported", effect=Effect.RARE,
        spoils=lambda call: call.gpu and call.gpu.capability >= (10, 0),
        marker="cutlass-dangling-reference",
    ),
    Defect(
        "cutlass-tactic-misread", "0.5.3 to 0.6.14", "0.6.15",
        trigger="autotuning",
        symptom="the second GEMM may run another tactic than the tuned one: a little slower",
        remedy=Remedy.NOT_NEEDED,
        upstream=3661, evidence="source", effect=Effect.NONE,
        spoils=lambda call: not _is_block(call), marker="cutlass-tactic-misread",
    ),
    Defect(
        "cutlass-atomic-sum", "0.4.1 to 0.6.14", "0.6.15",
        trigger="a tactic that sums the experts with atomics, which these builds cannot rule out",
        symptom="runs differ in their last bits",
        remedy=Remedy.WARN_IF_ASKED,
        upstream=3598, evidence="source", effect=Effect.NONE,
        spoils=_has_cutlass_gemms,
        provided=lambda build: "use_fused_finalize" not in build.parameters[FUNCTION],
    ),
    Defect(
        "cutlass-descriptor-race", "0.6.10 to 0.6.15.post1, 0.6.16.post3 to 0.6.17", "0.6.18",
        trigger="four-bit weights on Hopper",
        symptom="now and then a tile takes the next expert's scales: wrong rows",
        remedy=Remedy.REFUSE,
        upstream=5438, evidence="reported", effect=Effect.WRONG,
        spoils=_is_mixed, marker="cutlass-descriptor-race",
    ),
    Defect(
        "cutlass-scales-folded", "0.6.16 to 0.6.16.post2, 0.6.18 and later", None,
        trigger="MXFP4 on Hopper, packed as an earlier build wanted it",
        symptom="the new layout is assumed, and no shape is checked: wrong rows",
        remedy=Remedy.CHECK_LAYOUT,
        upstream=3738, evidence="source", effect=Effect.RARE,
        spoils=_is_mixed, marker="cutlass-scales-folded",
    ),
    Defect(
        "cutlass-residuals-by-row", "0.6.16 to 0.6.16.post2", "0.6.18",
        trigger="use_wfp4afp8_humming, with a residual scale for each expert",
        symptom="they are read by routed row: an error, or wrong rows if the two counts are equal",
        remedy=Remedy.CHECK_RESIDUALS,
        upstream=4431, evidence="source", effect=Effect.RARE,
        spoils=_is_mixed, marker="cutlass-residuals-by-row",
    ),
)  # fmt: skip
DEFECTS = {each.id: each for each in _DEFECTS}


def affecting(call: Call) -> list[Defect]:
    """Those that the call would be open to, if it were made directly."""
    return [each for each in DEFECTS.values() if each.affects(call)]
