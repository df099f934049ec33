"""What the GEMM's own host code tells the GPU of its operands, and whether that fits the tensors.

At the launcher level that code runs against `native/recording_driver.c`. A *tensor map* is the
descriptor through which a kernel's TMA unit reads or writes one operand.
"""

import contextlib
import ctypes
import json
import math
import types
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.rig.native.build import module_path

LEAST_BACKING = 128 * 1024
"""A map that claims this much may touch this much, whichever rows the kernel asks for."""
_ENDLESS = 2**31
_SWIZZLED_128, _SWIZZLED_8 = 3, 1


class Map(NamedTuple):
    address: int
    bits: int
    sizes: list
    """In values, the fastest dimension first."""
    strides: list
    """In bytes, from the second dimension on."""

    @property
    def is_endless(self):
        """It masks padding by a trick of overflow, and gives no number of rows."""
        return _ENDLESS in self.sizes

    @property
    def reach(self):
        outer = sum((n - 1) * step for n, step in zip(self.sizes[1:], self.strides, strict=True))
        return outer + self.sizes[0] * self.bits // 8


class _Allocations(TorchDispatchMode):
    """Keeps what the launcher allocates, so that an address still names one buffer afterwards."""

    def __init__(self, tensors):
        super().__init__()
        self._tensors = tensors

    def __torch_dispatch__(self, operation, kinds, arguments=(), options=None):
        self._tensors.append(operation(*arguments, **options or {}))
        return self._tensors[-1]


@contextlib.contextmanager
def recording(rig):
    """Yield a list that gains a record for each GEMM. `held[address]` is the tensor there."""
    gemms, module = [], rig.native.module

    def hear(line):
        ((kind, fields),) = json.loads(line).items()
        if kind == "gemm":
            gemms.append(types.SimpleNamespace(**fields, maps=[], held={}))
        elif kind == "map":
            gemms[-1].maps.append(Map(**fields))
        else:
            gemms[-1].pdl = fields["pdl"]

    class Watched:
        def __getattr__(self, name):
            def call(*arguments):
                tensors, before = [*arguments], len(gemms)
                with _Allocations(tensors):
                    result = getattr(module, name)(*arguments)
                for gemm in gemms[before:]:
                    gemm.route_map = _holder(gemm.row_to_token, tensors)
                    for address in (getattr(gemm, each) for each in _OPERANDS):
                        gemm.held[address] = _holder(address, tensors)
                return result

            return call

    listener = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(hear)
    library = ctypes.CDLL(str(module_path(rig.version, rig.level)))
    library.rig_listen(listener)
    rig.native.module = Watched()
    try:
        yield gemms
    finally:
        rig.native.module = module
        library.rig_listen(None)


_OPERANDS = "weights", "weight_scales", "input", "input_scales", "output", "output_scales"


def _end(tensor):
    """The address after its last value."""
    last = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr() + (last + 1) * tensor.itemsize


def _holder(address, values):
    tensors = (each for each in values if isinstance(each, torch.Tensor) and each.numel())
    holding = (each for each in tensors if each.data_ptr() <= address < _end(each))
    return max(holding, key=_end, default=None)


def _room(gemm, address):
    return 0 if gemm.held[address] is None else _end(gemm.held[address]) - address


def faults(gemm):
    """Yield each way in which a GEMM's operands do not fit, or belie the stand-in."""
    names = {getattr(gemm, name): name for name in _OPERANDS}
    if gemm.weights not in [each.address for each in gemm.maps]:
        yield "weights: no tensor map was recorded"
    for address, tensor in gemm.held.items():
        if tensor is not None and not tensor.is_contiguous():
            yield f"{names[address]}: the tensor has strides {tensor.stride()}, and is read densely"
    for name, needed in _bytes_read(gemm).items():
        if (room := _room(gemm, getattr(gemm, name))) < needed:
            yield f"{name}: {needed} bytes are used, and the buffer has {room}"
    for each in gemm.maps:
        name = names[each.address]
        room = _room(gemm, each.address)
        if each.address % 16 or any(step % 16 for step in each.strides):
            yield f"{name}: not aligned to 16 bytes"
        if each.is_endless and room < LEAST_BACKING:
            yield f"{name}: the buffer has {room} bytes, under 128 KiB"
        if not each.is_endless and each.reach > room:
            yield f"{name}: the map reaches {each.reach} bytes, and the buffer has {room}"
        if (believed := _believed(gemm, name, each)) != (seen := _outline(gemm, name, each)):
            yield f"{name}: the map has {seen}, and the stand-in reads {believed}"


def _row_bytes(gemm):
    """Of a row of the input, and of a row of the output."""
    columns, bits = gemm.weight_rows // gemm.halves, gemm.input_bits
    return gemm.depth * bits // 8, columns * (bits if gemm.quantized_output else 16) // 8


def _bytes_read(gemm):
    """Some operands are read without a map, so these follow from the sizes alone."""
    padded = gemm.max_tiles * gemm.tile_rows
    rows, (width, output_width) = gemm.tokens if gemm.row_to_token else padded, _row_bytes(gemm)
    needed = {"input": rows * width, "output": padded * output_width}
    if gemm.block_scaled:
        experts = _room(gemm, gemm.weights) // (gemm.weight_rows * width)
        needed["weight_scales"] = 4 * experts * gemm.weight_rows // 128 * gemm.depth // 128
        needed["input_scales"] = 4 * rows * gemm.depth // 128
    elif gemm.scale_group and gemm.input_bits < 16:
        needed["input_scales"] = rows * gemm.depth // gemm.scale_group
    return needed


def _outline(gemm, name, each):
    """The strides that say how an operand lies. Of scales, the bytes in a band of rows."""
    if name == "weights":
        return each.strides
    return each.strides[-1:] if name.endswith("scales") else each.strides[:1]


def _believed(gemm, name, each):
    width, output_width = _row_bytes(gemm)
    if name == "weights":
        block, rows, width = (
            gemm.depth_block,
            gemm.weight_rows,
            gemm.depth // (1 + gemm.fp4_weights),
        )
        return [block, rows * block, rows * width] if block else [width, rows * width]
    if not name.endswith("scales"):
        return [width if name == "input" else output_width]
    layout = _SWIZZLED_128 if name == "weight_scales" else gemm.input_scale_layout
    band = {_SWIZZLED_128: 128, _SWIZZLED_8: 8}.get(layout, 1)
    groups = gemm.depth // gemm.scale_group
    return [band * (groups if band == 1 else 4 * math.ceil(groups / 4))]


def hazards(gemm):
    """Name the defects that the chosen kernel can have, by what upstream says of its kind."""
    found = {"paired-ctas-hang"} if gemm.cluster > 1 else set()
    if gemm.static_scheduler and gemm.masks_padding and gemm.tile_rows == 64:
        found.add("static-tile-64-hangs")
    return found
