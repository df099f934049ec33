"""Compiles experts.cu for a layer's sizes, and launches it."""

import ctypes
import functools
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.kernels.common.finalize import ID_BITS
from fi_compat.kernels.sm90 import driver
from fi_compat.numerics import fp8

SOURCE = Path(__file__).with_name("experts.cu")
_THREADS, _SHARED_BYTES = 384, 204 * 1024
_Map = ctypes.c_ubyte * driver.MAP_BYTES


class Arguments(ctypes.Structure):
    """As in state.cuh. After the maps, each is an address or a number."""

    _fields_ = (
        *((name, _Map) for name in ("gate_up", "down", "x_map", "h_map")),
        *((name, ctypes.c_int64) for name in ("x", "x_scale", "x_scale_step", "x_scale_stride")),
        *((name, ctypes.c_int64) for name in ("gate_up_scale", "down_scale", "pair_weights")),
        *((name, ctypes.c_int64) for name in ("counts", "apart", "queues", "capacity", "ids")),
        *((name, ctypes.c_int64) for name in ("h", "h_scale", "results", "rows")),
    )


def arguments(*values: bytes | Tensor | int | None) -> Arguments:
    """Takes the fields in their order: maps, tensors and numbers."""

    def field(value: bytes | Tensor | int | None) -> object:
        if isinstance(value, bytes):
            return _Map.from_buffer_copy(value)
        return value.data_ptr() if isinstance(value, Tensor) else value

    return Arguments(*map(field, values))


class Sizes(NamedTuple):
    """The constants of a compilation. The source has their names in capitals."""

    local: int
    top_k: int
    hidden: int
    inner: int
    up_first: bool
    on_input: bool
    sorted_input: bool

    def options(self) -> list[str]:
        macros = {name.upper(): int(value) for name, value in self._asdict().items()} | {
            "ID_BITS": ID_BITS.value,
            "FP8_LARGEST": fp8.LARGEST,
            "FP8_SMALLEST": fp8.SMALLEST_MAGNITUDE,
            "ARGUMENT_BYTES": ctypes.sizeof(Arguments),
            "SHARED_BYTES": _SHARED_BYTES,
        }
        return [
            "-arch=sm_90a",
            "-std=c++17",
            *(f"-D{name}={each}" for name, each in macros.items()),
        ]


@functools.cache
def compiled(sizes: Sizes) -> bytes:
    return driver.compile_file(SOURCE, sizes.options())[0]


class Loaded:
    """The kernel on one GPU, which is the current one whenever this is used."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self._function = driver.Function(compiled(sizes), "hopper_experts", _THREADS, _SHARED_BYTES)
        self._blocks: int = torch.cuda.get_device_properties(device).multi_processor_count // 2 * 2

    def launch(self, arguments: Arguments, overlap: bool) -> None:
        self._function.launch(self._blocks, arguments, overlap)


loaded = functools.cache(Loaded)
