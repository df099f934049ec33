"""The ways in which experts are quantised. Other code reads a format's fields, never its name."""

from dataclasses import dataclass
from typing import Literal

from fi_compat.errors import unknown_name

BLOCK = 128
"""Width of a scale block, for weights and activations."""
_KERNEL_UNIT = 16

FormatName = Literal["block", "per-tensor", "per-channel", "mxfp8", "nvfp4", "mxfp4"]


@dataclass(frozen=True)
class Tile:
    """The part of a matrix that shares one scale. None stands for all rows, or all columns."""

    rows: int | None
    columns: int | None

    @property
    def is_whole(self) -> bool:
        return self.rows is None and self.columns is None

    def size(self, rows: int, columns: int) -> tuple[int, int]:
        """The tile's height and width in a matrix of this size."""
        return self.rows or rows, self.columns or columns

    def grid(self, rows: int, columns: int) -> tuple[int, int]:
        """How many scales a matrix of this size has, down and across."""
        return rows // self.rows if self.rows else 1, columns // self.columns if self.columns else 1


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """There is one instance of each, so formats compare by identity."""

    name: FormatName
    """As users write it, and as JSON shows it."""
    title: str
    element: Literal["e4m3", "e2m1"]
    """The type of a weight's value: FP8 or FP4. `values_per_byte` says only how it is packed."""
    weight_scale: Tile
    input_scale: Tile
    """Of activations that are quantised to suit these weights. A row is a token."""
    scale_type: Literal["float32", "e8m0", "e4m3"] = "float32"
    values_per_byte: int = 1
    largest: float = 448.0
    """The greatest magnitude that fits under a calibrated scale of 1."""
    global_scale: bool = False
    """Each matrix has an fp32 scale over its tiles' scales."""
    calibrated: bool = False
    """A checkpoint may bring static scales for the activations."""
    tolerance: tuple[float, float] = (0.08, 0.15)
    """The relative L2 error that is right, overall and in the worst row."""
    other_input: "Format | None" = None

    @property
    def input(self) -> "Format":
        """What activations are quantised to, for these weights."""
        return self.other_input or self

    @property
    def is_microscaled(self) -> bool:
        """A few values in a row share a scale of one byte."""
        return self.scale_type != "float32"

    @property
    def unit(self) -> int:
        """Ranks are dealt whole units of the intermediate size, so that no scale is split."""
        return self.weight_scale.columns or _KERNEL_UNIT

    @property
    def matrix_scale(self) -> str:
        """Where gate and up each have one scale for the whole matrix, the name of that tensor."""
        return "gate_up_global_scale" if self.global_scale else "gate_up_scale"

    @property
    def needs_calibration(self) -> bool:
        """Without a sample of inputs, float weights cannot be brought into this format."""
        return self.global_scale

    def __repr__(self) -> str:
        return f"Format({self.name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return named, (self.name,)


BLOCK_FP8 = Format("block", "block FP8", "e4m3", Tile(BLOCK, BLOCK), Tile(1, BLOCK))
PER_TENSOR_FP8 = Format(
    "per-tensor", "per-tensor FP8", "e4m3", Tile(None, None), Tile(None, None), calibrated=True
)
PER_CHANNEL_FP8 = Format("per-channel", "per-channel FP8", "e4m3", Tile(1, None), Tile(1, None))
MX_GROUP, NVFP4_GROUP = 32, 16
_MX_TILE = Tile(1, MX_GROUP)
MXFP8 = Format("mxfp8", "MXFP8", "e4m3", _MX_TILE, _MX_TILE, "e8m0")
MXFP4 = Format("mxfp4", "MXFP4", "e2m1", _MX_TILE, _MX_TILE, "e8m0", 2, other_input=MXFP8)
NVFP4 = Format(
    "nvfp4",
    "NVFP4",
    "e2m1",
    Tile(1, NVFP4_GROUP),
    Tile(1, NVFP4_GROUP),
    scale_type="e4m3",
    values_per_byte=2,
    largest=6 * 448.0,
    global_scale=True,
    calibrated=True,
    # Rounding to four bits costs about 0.1. The reference rounds too, but the least difference
    # before that step can make the two round independently, which leaves them 0.1 x sqrt(2) apart.
    tolerance=(0.16, 0.25),
)

FORMATS = (BLOCK_FP8, PER_TENSOR_FP8, PER_CHANNEL_FP8, MXFP8, NVFP4, MXFP4)


def named(name: object, among: tuple[Format, ...] = FORMATS) -> Format:
    for each in among:
        if each.name == name:
            return each
    raise unknown_name("format", name, (each.name for each in among))
