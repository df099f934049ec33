"""What comes of a model's call to `cutlass_fused_moe`, on the GPUs where engines make that call."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from fi_compat import plan
from fi_compat.cli.document import Section, by_model
from fi_compat.features import Features
from fi_compat.spec import LayerSpec, formats
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.cutlass import call as cutlass
from fi_compat.versions.cutlass import defects
from fi_compat.versions.cutlass.call import FUNCTION, Call
from fi_compat.versions.cutlass.defects import Defect, Remedy
from fi_compat.versions.defect import Effect

FLASHINFER, REFUSED = "FlashInfer", "refused"
_FOR_BLACKWELL = dict.fromkeys((formats.NVFP4, formats.MXFP4, formats.MXFP8), cutlass.MICROSCALED)
# By the major number of a GPU's capability. On a B200 engines take the trtllm functions.
_KINDS = {
    9: {
        formats.BLOCK_FP8: cutlass.BLOCK,
        formats.PER_TENSOR_FP8: cutlass.PER_TENSOR,
        formats.MXFP4: cutlass.MIXED_INPUT,
    },
    12: {formats.PER_TENSOR_FP8: cutlass.PER_TENSOR, **_FOR_BLACKWELL},
}


class Outlook(NamedTuple):
    runs_on: str
    """One of our backends, `FLASHINFER` or `REFUSED`."""
    direct: tuple[Defect, ...]
    """The defects that a direct call is open to, but for those that only cost time."""

    @property
    def unmended(self) -> list[Defect]:
        """Those that stop the call, or that it keeps, when it is made through us."""
        is_passed_on = self.runs_on in (FLASHINFER, REFUSED)
        lacking = Remedy.REFUSE, Remedy.UPGRADE
        return [each for each in self.direct if is_passed_on and each.remedy in lacking]

    def to_dict(self) -> dict[str, Any]:
        return {
            "runs_on": self.runs_on,
            "defects": [each.id for each in self.direct],
            "unmended": [each.id for each in self.unmended],
        }

    def lines(self) -> Iterator[str]:
        ways = {FLASHINFER: "goes to FlashInfer, with remedies", REFUSED: "is refused"}
        yield f"The call {ways.get(self.runs_on, f'runs on {self.runs_on}')}."
        for each in self.unmended:
            yield f"{each.id} has no remedy: {each.symptom}. {each.first_good} mends it."
        if self.direct:
            yield f"Made directly, it is open to {', '.join(each.id for each in self.direct)}."


def outlook(
    build: Features, gpu: Gpu | None, spec: LayerSpec, tp: int, backend: str = "auto"
) -> Outlook | None:
    """None where the function has no kernel for these weights, or is not what engines take."""
    kind = _KINDS.get(gpu.capability[0], {}).get(spec.format) if gpu else None
    if kind is None or FUNCTION not in build.parameters:
        return None
    call = Call(build, gpu, kind, spec.routing.top_k, tp, spec.num_experts // spec.local_experts)
    met = tuple(each for each in defects.affecting(call) if each.effect is not Effect.NONE)
    if plan.why_passed_on(call, backend) is None:
        shape = spec.local_experts, spec.hidden, spec.intermediate
        layer = call.layer(shape, 0, spec.activation, spec.terms)
        if (chosen := plan.choose(build, gpu, layer, backend).backend) or backend != "auto":
            return Outlook(chosen or REFUSED, met)
    is_refused = any(each.remedy is Remedy.REFUSE for each in met)
    return Outlook(REFUSED if is_refused else FLASHINFER, met)


def section(outlooks: Mapping[str, Outlook | None], on: str = "") -> Section:
    lines = {name: [*each.lines()] if each else [] for name, each in outlooks.items()}
    return by_model(f"Through {FUNCTION}{on}", lines)
