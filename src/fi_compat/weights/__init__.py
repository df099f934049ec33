"""Expert weights as checkpoints store them. Their type selects the kernel."""

from fi_compat.spec import Format
from fi_compat.weights.base import Weights, format_of, on, scales_of, sizes_of, tensors_of
from fi_compat.weights.block import BlockFp8Weights
from fi_compat.weights.mx import Mxfp4Weights, Mxfp8Weights
from fi_compat.weights.nvfp4 import Nvfp4Weights
from fi_compat.weights.per_channel import PerChannelFp8Weights
from fi_compat.weights.per_tensor import PerTensorFp8Weights

__all__ = [
    "KINDS",
    "BlockFp8Weights",
    "Mxfp4Weights",
    "Mxfp8Weights",
    "Nvfp4Weights",
    "PerChannelFp8Weights",
    "PerTensorFp8Weights",
    "Weights",
    "format_of",
    "on",
    "scales_of",
    "sizes_of",
    "tensors_of",
]

KINDS: dict[Format, type[Weights]] = {
    format_of(kind): kind
    for kind in (
        BlockFp8Weights,
        PerTensorFp8Weights,
        PerChannelFp8Weights,
        Mxfp8Weights,
        Nvfp4Weights,
        Mxfp4Weights,
    )
}
