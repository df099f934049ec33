"""A call to `cutlass_fused_moe`, as far as that decides who runs it and which defects it meets."""

import enum
from typing import NamedTuple

from fi_compat.features import Features
from fi_compat.spec import Format, LayerSpec, Layout, Routing
from fi_compat.spec.activations import Activation
from fi_compat.spec.formats import BLOCK_FP8, PER_TENSOR_FP8
from fi_compat.spec.gpus import Gpu

FUNCTION = "cutlass_fused_moe"
HOPPER = 9, 0


class Kind(enum.Enum):
    """The families of weights for which the function takes different paths."""

    BLOCK_FP8 = "block FP8"
    PER_TENSOR_FP8 = "per-tensor FP8"
    MIXED_INPUT = "four-bit"
    """MXFP4 or INT4 weights that Hopper widens to the input's type."""
    MICROSCALED = "microscaled"
    """NVFP4, MXFP4 or MXFP8 on Blackwell's tensor cores."""
    UNQUANTIZED = "unquantised"


OUR_FORMATS: dict[Kind, Format] = {Kind.BLOCK_FP8: BLOCK_FP8, Kind.PER_TENSOR_FP8: PER_TENSOR_FP8}


class Call(NamedTuple):
    features: Features
    gpu: Gpu | None
    kind: Kind
    top_k: int
    tp_size: int = 1
    ep_size: int = 1

    @property
    def is_on_hopper(self) -> bool:
        return self.gpu is not None and self.gpu.capability == HOPPER

    def why_not_ours(self, backend: str) -> str | None:
        """None if our own backends are to be asked. Only on Hopper are they known to be faster."""
        if self.kind not in OUR_FORMATS:
            return f"we run no {self.kind.value} weights in this function's layouts"
        if backend == "trtllm":
            return "FI_COMPAT_BACKEND=trtllm asks for FlashInfer's kernels"
        if backend == "auto" and self.gpu is not None and not self.is_on_hopper:
            return f"our kernels are not known to be as fast on {self.gpu.architecture}"
        return None

    def layer(
        self,
        shape: tuple[int, int, int],
        ep_rank: int,
        activation: type[Activation],
        terms: frozenset[str],
    ) -> LayerSpec:
        """For our backends. `shape` is the second weights': local experts, hidden, intermediate."""
        (local, hidden, intermediate), format = shape, OUR_FORMATS[self.kind]
        return LayerSpec(
            format,
            local * self.ep_size,
            local,
            local * ep_rank,
            hidden,
            intermediate,
            Routing("custom", self.top_k),
            static_scales=format.calibrated,
            layout=Layout(up_first=True),
            drop_in=True,
            activation=activation,
            terms=terms,
            float_input=self.kind is Kind.BLOCK_FP8,
        )
