"""What FlashInfer's own function would do with a layer, called plainly and with no remedy."""

from typing import NamedTuple

from fi_compat.backends.trtllm import support
from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import routing_methods
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects import affecting
from fi_compat.versions.trtllm.remedies import Action

# The other actions are for defects of input that a plain call need not have.
_MET = Action.ROUTE_OUTSIDE, Action.OUTSIDE_UNLESS_NAMED, Action.AVOID_KERNEL, Action.MEND
_WORST_FIRST = {
    Effect.RAISES: "raises",
    Effect.WRONG: "wrong",
    Effect.HANGS: "hangs",
    Effect.RARE: "rare",
}


class Forecast(NamedTuple):
    setup: CallSetup | None
    objections: tuple[str, ...]
    """Why the build refuses the call, if it does."""
    defects: tuple[Defect, ...] = ()

    @property
    def outcome(self) -> str:
        return "raises" if self.objections else outcome_of(self.defects)


def forecast(features: Features, gpu: Gpu | None, spec: LayerSpec) -> Forecast:
    if unfit := tuple(support.machine_objections(features, gpu)):
        return Forecast(None, unfit)
    setup = support.plain_setup(features, spec)
    if setup is None:
        return Forecast(None, ("this build has no kernel for these weights, or no such routing",))
    limits = tuple(routing_methods.objections(features, spec, setup.kernel, setup.method))
    return Forecast(setup, limits, tuple(affecting(Call(features, spec, setup, gpu), *_MET)))


def outcome_of(defects: tuple[Defect, ...]) -> str:
    effects = {defect.effect for defect in defects}
    return next((word for effect, word in _WORST_FIRST.items() if effect in effects), "right")
