"""Compiles experts.cu for a layer, and launches it."""

import functools
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.kernels.common.addresses import Relocatable
from fi_compat.kernels.common.configs import Hopper
from fi_compat.kernels.common.finalize import ID_BITS
from fi_compat.kernels.sm90 import cache, driver
from fi_compat.kernels.sm90.tensor_maps import Map
from fi_compat.numerics import fp8
from fi_compat.spec import LayerSpec, round_up
from fi_compat.tensors.scale_factors import Terms

SOURCE = Path(__file__).with_name("experts.cu")
_THREADS, _SHARED_BYTES = 384, 224 * 1024
_WORDS = """
    x x_scale x_scale_step x_scale_stride
    gate_scale gate_stride up_scale up_stride down_scale down_stride
    bias alpha beta limit up_limit pair_weights
    counts apart queues capacity ids h h_scale results rows floods_l2
    gate_up_groups down_groups
""".split()  # noqa: SIM905
_MAPS = "gate_up", "down", "x_map", "h_map"
_PADDED_WORDS = round_up(len(_WORDS), 8)  # Maps are aligned to 64 bytes.
_LAYOUT = struct.Struct(f"{driver.MAP_BYTES}s" * len(_MAPS) + f"{_PADDED_WORDS}q")
Word = Tensor | int | None


class Arguments:
    """As in state.cuh: the maps, and then words, each of which is an address or a number."""

    def __init__(self, maps: Sequence[Map | None], words: Sequence[Word]) -> None:
        self._maps = [each and (each.axes, each.fetch) for each in maps]
        fields = *(each and each.tensor for each in maps), *words
        padding = [0] * (_PADDED_WORDS - len(words))
        self._fields = Relocatable([*(0 if each is None else each for each in fields), *padding])

    def packed(self, starts: Sequence[int]) -> bytes:
        """For a call whose tensors start at these addresses."""
        fields = self._fields.at(starts)
        for index, each in enumerate(self._maps):
            fields[index] = driver.tensor_map(fields[index], *each) if each else b""
        return _LAYOUT.pack(*fields)


def by_expert(scales: Iterable[Tensor | None]) -> Iterator[Word]:
    """The fields of a `ByExpert` for each."""
    for each in scales:
        yield from (None, 0) if each is None else (each, each.stride(0))


class Variant(NamedTuple):
    """The constants of a compilation. The source has their names in capitals."""

    local: int
    top_k: int
    hidden: int
    inner: int
    up_first: bool
    on_input: bool
    four_bits: bool
    scale_rows: int
    group: int
    has_global_scale: bool
    activation: str
    gated: bool
    has_bias: bool
    has_alpha: bool
    has_beta: bool
    has_limit: bool
    results_in_l2: bool
    sorted_input: bool
    tile_rows: int
    down_rounds: int
    steps_to_claim: int

    @classmethod
    def of(cls, spec: LayerSpec, config: Hopper, terms: Terms, results_in_l2: bool) -> "Variant":
        format, routing = spec.format, spec.routing
        return cls(
            *(spec.local_experts, routing.top_k, spec.hidden, spec.intermediate),
            *(spec.layout.up_first, routing.weight_on_input),
            four_bits=format.element == "e2m1",
            scale_rows=format.weight_scale.rows or 0,
            group=format.unit,
            has_global_scale=format.global_scale,
            activation=spec.activation.__name__,
            gated=spec.activation.gated,
            has_bias=terms.gate_up_bias is not None,
            has_alpha=terms.alpha is not None,
            has_beta=terms.beta is not None,
            has_limit=terms.limit is not None,
            results_in_l2=results_in_l2,
            sorted_input=config.sorts_input,
            tile_rows=config.rows,
            down_rounds=config.down_rounds,
            steps_to_claim=config.steps_to_claim,
        )

    @property
    def cluster(self) -> int:
        return 1 if self.four_bits else 2

    def options(self) -> list[str]:
        macros = {
            name.upper(): int(value) if isinstance(value, bool) else value
            for name, value in self._asdict().items()
        } | {
            "CLUSTER": self.cluster,
            "ID_BITS": ID_BITS.value,
            "FP8_LARGEST": fp8.LARGEST,
            "FP8_SMALLEST": fp8.SMALLEST_MAGNITUDE,
            "ARGUMENT_BYTES": _LAYOUT.size,
            "SHARED_BYTES": _SHARED_BYTES,
        }
        return [
            "-arch=sm_90a",
            "-std=c++17",
            *(f"-D{name}={each}" for name, each in macros.items()),
        ]


@functools.cache
def compiled(variant: Variant) -> bytes:
    options = variant.options()
    sources = [path.read_text("utf-8") for path in sorted(SOURCE.parent.rglob("*.cu*"))]
    description = repr((driver.compiler_version(), options, sources))
    return cache.cached(description, lambda: driver.compile_file(SOURCE, options)[0])


class Loaded:
    """The kernel on one GPU, which is the current one whenever this is used."""

    def __init__(self, variant: Variant, device: torch.device) -> None:
        code, cluster = compiled(variant), variant.cluster
        self._function = driver.Function(code, "hopper_experts", _THREADS, _SHARED_BYTES)
        multiprocessors: int = torch.cuda.get_device_properties(device).multi_processor_count
        self._blocks = multiprocessors // cluster * cluster

    def launch(self, arguments: bytes, overlap: bool, stream: int) -> None:
        self._function.launch(self._blocks, arguments, overlap, stream)


loaded = functools.cache(Loaded)
