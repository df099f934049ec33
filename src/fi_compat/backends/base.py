"""What every backend provides. Imports no torch, since the planner reads it."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Protocol

from fi_compat.features import Features
from fi_compat.spec import Format, LayerSpec
from fi_compat.spec.activations import Activation
from fi_compat.spec.gpus import Gpu

if TYPE_CHECKING:
    import torch
    from torch import Tensor

    from fi_compat.tensors import Batch, ExpertTensors

Extra = Mapping[str, object] | None
"""A drop-in call's further arguments, by FlashInfer's names."""


class Note(NamedTuple):
    """A workaround or a caveat. Its id stays the same when its wording changes."""

    id: str
    text: str

    def __str__(self) -> str:
        return f"{self.id}: {self.text}"


def ids(notes: Iterable[Note]) -> list[str]:
    return [note.id for note in notes]


class Cost(NamedTuple):
    """What one batch takes of FlashInfer."""

    calls: int
    rows_per_token: int


@dataclass(frozen=True)
class Assessment:
    """A backend's answer to the planner. It can run the layer exactly when it has no objections."""

    objections: tuple[str, ...] = ()
    workarounds: tuple[Note, ...] = ()
    caveats: tuple[Note, ...] = ()
    warnings: tuple[Note, ...] = ()
    """Those caveats that the user is warned of."""
    wrong_if_direct: bool = False
    """Among the objections is a defect that gives a direct call a wrong result, and no error."""
    rounds_statically: bool = False
    """Activations are rounded under the calibrated scales, so a reference must round them too."""
    from_logits: Cost | None = None
    pre_routed: Cost | None = None
    instructions: object = None
    """What the backend tells its own `runner`, `load` and `unload`."""
    if_named: "Assessment | None" = None
    """The answer where this routing is asked for by name, which alone may keep a defect."""


class Review(NamedTuple):
    """What a backend sees in the weights' values. The result is right whatever they are."""

    slow_because: str | None = None
    """Why another backend should run these values, if one can."""


class Shortcut(Protocol):
    def __call__(
        self,
        tensors: "ExpertTensors",
        x: "Tensor",
        x_scale: "Tensor | None",
        logits: "Tensor",
        out: "Tensor | None",
        extra: Extra,
    ) -> "Tensor | None":
        """Run input that needs no staging. For any other, do nothing and return None."""


class Runner(ABC):
    """Runs batches. It holds no weights, so it serves every layer of one description."""

    shortcut: Shortcut | None = None
    logits_types: tuple[str, ...] = ("float32",)
    """Those that reach different kernels, and that the self-check therefore tries."""

    @abstractmethod
    def __call__(
        self, tensors: "ExpertTensors", batch: "Batch", out: "Tensor | None", extra: Extra = None
    ) -> "Tensor":
        """Return the layer's output, in `out` if that is given. `out` is contiguous.

        The plan has made sure that `extra` holds only hints about speed, or what this can honour.
        """

    def takes_unaltered(self, batch: "Batch") -> bool:
        return False

    def unaltered(
        self, tensors: "ExpertTensors", batch: "Batch", out: "Tensor | None", extra: Extra
    ) -> "Tensor | Sequence[Tensor]":
        """Return all that one call to FlashInfer returns, for options that change the result."""
        raise NotImplementedError

    def sizes_to_check(self, pre_routed: bool) -> Sequence[int]:
        """Batch sizes that reach the kernels which a few tokens do not."""
        return ()

    def rehearse(self, tensors: "ExpertTensors", batches: "Sequence[Batch]") -> None:  # noqa: B027
        """Ask for each Triton launch that batches of these types can need, at any size.

        The launches are only compiled. Nothing else may run on their results.
        """

    def has_met_slow_values(self) -> bool:
        """Did a call since the last asking meet values that `review` calls slow? Never waits."""
        return False

    def tuning(self) -> contextlib.AbstractContextManager[None]:
        """Forget earlier tuning, and tune the calls made meanwhile, if this runner is tuned."""
        return contextlib.nullcontext()

    def untuned(self) -> contextlib.AbstractContextManager[None]:
        """Keep the calls made meanwhile out of any autotuning."""
        return contextlib.nullcontext()


class Backend(ABC):
    """One way to run experts. The planner refuses for it whatever it has not listed."""

    name: str
    formats: tuple[Format, ...]
    activations: tuple[type[Activation], ...]
    routings: tuple[str, ...] = ("external",)
    """Who can route, best first: the backend's kernel (native) or our router (external)."""
    calls_flashinfer = False
    takes_options = False
    """It passes `LayerSpec.options` on to the function that they were meant for."""
    takes_split_limit = False
    """It can apply a limit to gate and up rows that have different global scales."""
    repacks = False
    """It has a `load` of its own. Otherwise it runs on tensors in the checkpoint's layout."""
    can_be_batch_invariant = False
    """It honours `Hints.batch_invariant`."""
    is_reference = False
    """It defines what is right, so it is not checked, and is too slow to choose for a GPU."""

    def is_meant_for(self, gpu: Gpu | None) -> bool:
        """Should the user be warned if `auto` passes this backend over on this GPU?"""
        return False

    @abstractmethod
    def assess(
        self, features: Features, gpu: Gpu | None, spec: LayerSpec, routing: str
    ) -> Assessment:
        """A pure function, which imports no torch."""

    @abstractmethod
    def runner(self, assessment: Assessment, spec: LayerSpec, device: "torch.device") -> Runner: ...

    def review(self, assessment: Assessment, spec: LayerSpec, tensors: "ExpertTensors") -> Review:
        """Read the weights' values, stored or as a drop-in call gives them."""
        return Review()

    def suspect_experts(
        self, assessment: Assessment, spec: LayerSpec, tensors: "ExpertTensors"
    ) -> list[int]:
        """Name the local experts whose values may meet a defect, the likeliest first."""
        return []

    def load(
        self, assessment: Assessment, spec: LayerSpec, stored: "ExpertTensors"
    ) -> "ExpertTensors":
        """Put a checkpoint's tensors in the form that the runner takes."""
        return stored

    def altered_by_load(
        self, assessment: Assessment, spec: LayerSpec, stored: "ExpertTensors"
    ) -> list[int]:
        """Name the experts whose values a workaround changes."""
        return []

    def unload(
        self, assessment: Assessment, spec: LayerSpec, loaded: "ExpertTensors"
    ) -> "ExpertTensors":
        """Invert `load` bit for bit, except in the experts that it altered."""
        return loaded
