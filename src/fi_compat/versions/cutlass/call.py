"""A call to `cutlass_fused_moe`, as far as that decides who runs it and which defects it meets."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from fi_compat.features import Features
from fi_compat.spec import Format, LayerSpec, Layout, Routing
from fi_compat.spec.activations import Activation
from fi_compat.spec.formats import BLOCK_FP8, PER_TENSOR_FP8
from fi_compat.spec.gpus import Gpu

FUNCTION = "cutlass_fused_moe"
HOPPER = 9, 0


@dataclass(frozen=True)
class Kind:
    """A family of weights for which the function takes a path of its own."""

    title: str
    gemm: Literal["CUTLASS", "DeepGEMM", "mixed input"] = "CUTLASS"
    """DeepGEMM is an embedded copy, and is compiled inside the call."""
    format: Format | None = None
    """None where our backends cannot read the weights as this function lays them out."""
    writes_input_type: bool = False
    """Whatever `output_dtype` says."""
    may_pack_input: bool = False

    @property
    def has_static_scales(self) -> bool:
        return self.format is not None and self.format.calibrated

    @property
    def has_block_scales(self) -> bool:
        return self.format is not None and not self.format.weight_scale.is_whole


BLOCK = Kind(BLOCK_FP8.title, "DeepGEMM", BLOCK_FP8, writes_input_type=True)
PER_TENSOR = Kind(PER_TENSOR_FP8.title, format=PER_TENSOR_FP8)
MIXED_INPUT = Kind("four-bit", "mixed input")
"""MXFP4 or INT4 weights that Hopper widens to the input's type."""
MICROSCALED = Kind("microscaled", may_pack_input=True)
"""NVFP4, MXFP4 or MXFP8 on Blackwell's tensor cores."""
UNQUANTIZED = Kind("unquantised", writes_input_type=True)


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

    def layer(
        self,
        shape: tuple[int, int, int],
        ep_rank: int,
        activation: type[Activation],
        terms: frozenset[str],
    ) -> LayerSpec:
        """For our backends. `shape` is the second weights': local experts, hidden, intermediate."""
        (local, hidden, intermediate), format = shape, self.kind.format
        assert format is not None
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
            float_input=not format.calibrated,
        )
