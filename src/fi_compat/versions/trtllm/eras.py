"""One adapter per era of behaviour: how that era wants logits and groups, and what it can take."""

from dataclasses import dataclass
from typing import NamedTuple

from fi_compat.features import Features
from fi_compat.spec import Routing
from fi_compat.versions.assumptions import holds
from fi_compat.versions.trtllm.call_setup import FIRST_LATE, LogitsType
from fi_compat.versions.trtllm.kernels import BLOCK_FP8, Kernel


class Shape(NamedTuple):
    """The size of a routing problem that a kernel solves correctly."""

    columns: int
    top_k: int
    exact: bool = False
    """It is right for this top_k only, not for smaller ones."""


_EVERY_BUILD = Shape(128, 8)


@dataclass(frozen=True)
class Bf16Era:
    """Nightly 20251023 to 0.6.7: fp32 logits for DeepSeekV3, bf16 for every other method.

    Those calls are right on later builds too, so an unrecognised later build gets this adapter.
    """

    features: Features
    name = "bf16 logits"
    takes_sigmoid_logits = False

    def logits_type(self, method: str) -> LogitsType:
        return "fp32" if method == "DeepSeekV3" else "bf16"

    def groups(self, method: str, routing: Routing | None) -> tuple[int | None, int | None]:
        if method != "DeepSeekV3":
            return None, None
        return (routing.n_group, routing.topk_group) if routing and routing.grouped else (1, 1)

    def shapes(self, method: str) -> list[Shape]:
        return [Shape(*tier) for tier in self.features.limits.get(method, [_EVERY_BUILD])]

    def top_k_shapes(self, most_columns: int = FIRST_LATE) -> list[Shape]:
        """What TopK can take as synthetic logits. `most_columns` bounds the two-stage kernel."""
        shapes = self.shapes("TopK")
        if not holds(self.features, "two-stage-top-k"):
            return shapes
        # Beyond 128 columns this kernel needs all ten picks; beyond 384 it can lose two of them.
        ten = [Shape(most_columns, 10, exact=True) for shape in shapes if shape[:2] == (512, 10)]
        return [*(Shape(128, shape.top_k) for shape in shapes), *ten]


@dataclass(frozen=True)
class Fp32Era(Bf16Era):
    """0.4.1 and nightlies to 20251022: demands fp32 logits, and integers for the groups."""

    name = "fp32 logits"
    takes_sigmoid_logits = True

    def logits_type(self, method: str) -> LogitsType:
        if method == "Llama4":
            return "bf16"
        return "fp32" if method == "DeepSeekV3" else "bf16-in-fp32"

    def groups(self, method: str, routing: Routing | None) -> tuple[int | None, int | None]:
        # Without groups this launcher allows only top_k=1.
        return (0, 0) if method == "Llama4" else super().groups("DeepSeekV3", routing)


@dataclass(frozen=True)
class TieredEra(Bf16Era):
    """From 0.6.8: logits are read in their own type, by kernels compiled for listed sizes."""

    name = "tiered routing"

    def logits_type(self, method: str) -> LogitsType:
        return "either"


@dataclass(frozen=True)
class FirstFp4Era(Bf16Era):
    """The FP4 launcher of `Fp32Era`'s builds, which already takes bf16 logits and no groups."""

    takes_sigmoid_logits = True


Era = Bf16Era


def era_of(features: Features, kernel: Kernel = BLOCK_FP8) -> Era:
    if holds(features, "fp32-logits-read-as-bf16"):
        return FirstFp4Era(features) if kernel.takes_fp4 else Fp32Era(features)
    return TieredEra(features) if holds(features, "logits-read-as-given") else Bf16Era(features)


def reads_logits_as_known(features: Features) -> bool:
    """Without this evidence no logits are safe: each era misreads the other's."""
    return "fp32-logits-read-as-bf16" in features.markers
