"""The orders in which the rows of a weight matrix can lie."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """How weight rows lie in memory. The default is a checkpoint's: gate rows, then up rows."""

    up_first: bool = False
    interleaved: bool = False
    """Up and gate rows alternate."""
    shuffle: int = 0
    """Rows are shuffled in groups of this many: 0, 16 or 32. Scales of a byte are then swizzled."""
    blocked: bool = False
    """FlashInfer's BlockMajorK: [E, K / 128, N, 128] in place of [E, N, K]."""


CHECKPOINT = Layout()
FLASHINFER_BLOCK = Layout(up_first=True, shuffle=16, blocked=True)
"""Of the block kernel's layouts, the one that is reported to be fastest on Blackwell."""
FLASHINFER_INTERLEAVED = Layout(up_first=True, interleaved=True, shuffle=32)
"""For the kernels that fuse the activation. Scales that vary by row move with their rows."""
