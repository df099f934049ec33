"""One expert's gate, up or down matrix, however a checkpoint names, stacks and turns it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError
from fi_compat.spec import BLOCK, Format
from fi_compat.spec.formats import MX_GROUP

if TYPE_CHECKING:
    from torch import Tensor

# What follows a matrix's name, in native FP8, ModelOpt and compressed-tensors checkpoints.
VALUES = ("weight", "weight_packed", "blocks", "")
SCALE = ("weight_scale_inv", "weight_scale", "scale_inv", "scale", "scales")
GLOBAL_SCALE = ("weight_scale_2", "weight_global_scale")
INPUT_SCALE = ("input_scale", "activation_scale", "input_global_scale")
BIAS = ("bias",)
HARMLESS = ("output_scale", "weight_shape")

FLOATS = ("F32", "BF16", "F16")
_GROUP_BYTES = MX_GROUP // 2
# The types that safetensors files give to values by their width, and to each type of scale.
STORED_VALUES = {1: ("F8_E4M3",), 2: ("U8", "I8")}
_STORED_SCALES = {
    "float32": (*FLOATS, "F8_E8M0", "U8"),
    "e8m0": ("F8_E8M0", "U8"),
    "e4m3": ("F8_E4M3",),
}


@dataclass(frozen=True)
class Matrix:
    """Always addressed as [outputs, inputs]."""

    tensors: Tensors
    stem: str
    parts: Mapping[str, str]
    """Tensor names, by what follows the stem."""
    shape: tuple[int, int]
    expert: int
    stacked: int | None
    """How many experts the tensors hold, where they have an axis for that."""
    half: int | None
    """Which half of the tensors' rows this is, where gate and up are joined."""
    transposed: bool = False
    interleaved: bool = False
    """The joined gate and up rows alternate."""
    flat: bool = False
    """The stacked experts follow each other along the tensor's first axis."""

    def has(self, suffixes: tuple[str, ...]) -> bool:
        return any(suffix in self.parts for suffix in suffixes)

    def missing(self, suffixes: tuple[str, ...]) -> InputError:
        others = " or ".join(filter(None, suffixes[1:]))
        joint = "_" if self.has(("", "blocks")) else "."
        more = f" (or {others})" if others else ""
        return self.tensors.missing(f"{self.stem}{joint}{suffixes[0]}{more}")

    def name(self, suffixes: tuple[str, ...], dtypes: tuple[str, ...] = ()) -> str:
        found = [self.parts[suffix] for suffix in suffixes if suffix in self.parts]
        if not found:
            raise self.missing(suffixes)
        if len(found) > 1:
            raise self._error(found[0], f"and {found[1]} are both there; expected only one")
        if dtypes and (dtype := self.tensors.dtype(found[0])) not in dtypes:
            expected = f"expected {' or '.join(dtypes)}, going by the config's quantization_config"
            raise self._error(found[0], f"has dtype {dtype}; {expected}")
        return found[0]

    def check_unscaled(self) -> None:
        """Floats beside a scale may be the true weights, or FP8 values that were cast up."""
        for suffix in self.parts.keys() & set(SCALE):
            complaint = "lies beside float weights, so it is ambiguous whether it applies to them"
            raise self._error(self.parts[suffix], f"{complaint}. Save them compressed, or unscaled")

    def stored_shape(self, tile: tuple[int, int]) -> tuple[int, ...]:
        """The shape of a tensor that has one entry per tile."""
        rows, columns = self._grid(tile)
        rows *= 1 if self.half is None else 2
        outer, inner = (columns, rows) if self.transposed else (rows, columns)
        if self.stacked is None:
            return outer, inner
        return (self.stacked * outer, inner) if self.flat else (self.stacked, outer, inner)

    def values_shape(self, name: str) -> tuple[int, ...]:
        """gpt-oss gives the bytes of each MXFP4 group an axis of their own. This joins them."""
        shape = self.tensors.shape(name)
        is_grouped = len(shape) == 4 and shape[3] == _GROUP_BYTES
        return (*shape[:2], shape[2] * _GROUP_BYTES) if is_grouped else shape

    def check_values(self, name: str, per_byte: int) -> tuple[int, ...]:
        """Return their shape."""
        expected = self.stored_shape((1, per_byte))
        if self.values_shape(name) != expected:
            raise self._wrong_shape(name, f"{list(expected)}")
        return expected

    def bands(
        self, name: str, per_byte: int, rows: slice, columns: slice, size: int
    ) -> Iterator[tuple[slice, slice, "Tensor"]]:
        """Yield the stored values in a window, with where in the window they go.

        A band has about `size` values at most, and starts on a block boundary of the window.
        """
        expected = self.check_values(name, per_byte)
        outer, inner = (columns, rows) if self.transposed else (rows, columns)
        for down, stored_rows in _steps(outer, size // expected[-1]):
            for across, stored_columns in _steps(inner, size // BLOCK):
                if self.transposed:
                    yield across, down, self._band(name, stored_columns, stored_rows)
                else:
                    yield down, across, self._band(name, stored_rows, stored_columns)

    def _band(self, name: str, rows: slice, columns: slice) -> "Tensor":
        if self.interleaved:
            rows = slice(2 * rows.start, 2 * rows.stop)
        else:
            rows = _shifted(rows, self.shape[0] * (self.half or 0))
        outer, inner = (columns, rows) if self.transposed else (rows, columns)
        shape = self.tensors.shape(name)
        if self.flat:
            above = self.expert * shape[0] // (self.stacked or 1)
            band = self.tensors.read(name, (_shifted(outer, above), inner))
        elif len(shape) == 4:
            groups = slice(inner.start // _GROUP_BYTES, -(-inner.stop // _GROUP_BYTES))
            band = self.tensors.read(name, (self.expert, outer, groups)).flatten(1)
            band = band[:, _shifted(inner, -groups.start * _GROUP_BYTES)]
        else:
            band = self.tensors.read(name, (*self._mine(), outer, inner))
        band = band.T if self.transposed else band
        return band[self.half :: 2] if self.interleaved else band

    def bias_name(self) -> str:
        """This and the other `_name` methods check the tensor's type and shape."""
        name, halves = self.name(BIAS, FLOATS), 1 if self.half is None else 2
        expected = *([self.stacked] if self.stacked else []), halves * self.shape[0]
        if self.tensors.shape(name) != expected:
            raise self._wrong_shape(name, f"{list(expected)}")
        return name

    def bias(self) -> "Tensor":
        """Return a value for each output."""
        return self._own_rows(self.tensors.read(self.bias_name(), self._mine()))

    def scales_name(self, format: Format) -> str:
        if format.weight_scale.is_whole:
            return self.scalar_name(SCALE)
        by_tile = format.weight_scale.columns is not None
        name = self.name(SCALE, _STORED_SCALES[format.scale_type] if by_tile else FLOATS)
        tile = format.weight_scale.size(*self.shape)
        expected, shape = self.stored_shape(tile), self.tensors.shape(name)
        *leading, rows, columns = expected
        if self.half is not None and (tile[0] > 1 if self.interleaved else self.shape[0] % tile[0]):
            raise self._error(name, "has blocks that span gate and up rows, which is not supported")
        accepted = [expected]
        if tile == (1, self.shape[1]):
            if shape == tuple(leading):  # ModelOpt gives Llama 4 one value per expert.
                return self.scalar_name(SCALE)
            accepted += [(*leading, rows * columns), (*leading, rows * columns, 1)]
        elif not self.transposed:
            # ModelOpt's form. Beside transposed values, it writes this one the other way round.
            accepted.append((*leading, rows, 1, columns, 1))
        if shape not in accepted:
            meaning = f"one scale per {tile[0]} outputs and {tile[1]} inputs"
            raise self._wrong_shape(name, f"{list(expected)}, that is {meaning}")
        return name

    def scales(self, format: Format) -> "Tensor":
        """Return one scale per tile, for a format that has several to a matrix."""
        import torch

        name = self.scales_name(format)
        expected = self.stored_shape(format.weight_scale.size(*self.shape))
        if self.tensors.shape(name) == expected[:-2]:
            value = self.scalar(SCALE)
            return torch.full((self.shape[0], 1), value, dtype=torch.float32, device="cpu")
        grid = self.tensors.read(name, self._mine()).reshape(expected[-2:])
        return self._own_rows(grid.T if self.transposed else grid)

    def _own_rows(self, joined: "Tensor") -> "Tensor":
        if self.half is None:
            return joined
        return joined[self.half :: 2] if self.interleaved else joined.chunk(2)[self.half]

    def scalar_name(self, suffixes: tuple[str, ...]) -> str:
        name = self.name(suffixes, FLOATS)
        shape, experts = self.tensors.shape(name), self.stacked or 1
        count, widths = math.prod(shape), (1,) if self.half is None else (1, 2)
        if count != 1 and not (shape[0] == experts and count / experts in widths):
            by_expert = f" or one for each of the {experts} experts" if self.stacked else ""
            raise self._wrong_shape(name, f"a single value{by_expert}")
        return name

    def scalar(self, suffixes: tuple[str, ...]) -> float:
        """Return a scale of the whole matrix or its input, as one that multiplies."""
        name = self.scalar_name(suffixes)
        is_shared = math.prod(self.tensors.shape(name)) == 1
        row = self.tensors.read(name, () if is_shared else self._mine()).flatten()
        value = row[-1 if self.half else 0].float()
        # compressed-tensors' global scales divide. Zero is one that was never calibrated.
        return float(1 / value if name.endswith("global_scale") and value else value)

    def _mine(self) -> tuple[int, ...]:
        return () if self.stacked is None else (self.expert,)

    def _grid(self, tile: tuple[int, int]) -> tuple[int, int]:
        return -(-self.shape[0] // tile[0]), -(-self.shape[1] // tile[1])

    def _wrong_shape(self, name: str, expected: str) -> InputError:
        shape = list(self.tensors.shape(name))
        return self._error(name, f"has shape {shape}; going by the config, expected {expected}")

    def _error(self, name: str, complaint: str) -> InputError:
        return InputError(f"{self.tensors.origin}: {name} {complaint}.")


def _shifted(window: slice, by: int) -> slice:
    return slice(window.start + by, window.stop + by)


def _steps(window: slice, about: int) -> Iterator[tuple[slice, slice]]:
    """Cut a window into multiples of 128. Yield each piece's place within it, then overall."""
    step = max(about // BLOCK, 1) * BLOCK
    for start in range(window.start, window.stop, step):
        stop = min(start + step, window.stop)
        yield slice(start - window.start, stop - window.start), slice(start, stop)
