"""Rounding to float8_e4m3fn in PyTorch."""

import torch
from torch import Tensor

DTYPE = torch.float8_e4m3fn
LARGEST = 448.0
SMALLEST_MAGNITUDE = 1e-30
"""Floor under the magnitude that a scale is made from, so that zeros get a usable scale."""


def cast(values: Tensor) -> Tensor:
    """Saturate, as the GPU's conversion does; PyTorch's gives NaN on overflow."""
    return values.clamp(-LARGEST, LARGEST).to(DTYPE)


def scale_for(largest: Tensor) -> Tensor:
    """The scale under which the magnitude `largest` just fits."""
    return largest.clamp_min(SMALLEST_MAGNITUDE) / LARGEST


def quantize(matrix: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Quantise [N, K] in tiles of rows x columns. The scales are [N / rows, K / columns]."""
    height, width = matrix.shape
    tiles = matrix.float().reshape(height // rows, rows, width // columns, columns)
    scales = scale_for(tiles.abs().amax((1, 3), keepdim=True))
    return cast(tiles / scales).reshape(height, width), scales[:, 0, :, 0]


def quantize_experts(weights: Tensor, rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """`quantize` each matrix of [E, N, K], one at a time to keep the fp32 copy small."""
    experts, height, width = weights.shape
    values = torch.empty(weights.shape, dtype=DTYPE, device=weights.device)
    scales = values.new_empty((experts, height // rows, width // columns), dtype=torch.float32)
    for expert, matrix in enumerate(weights.detach()):
        values[expert], scales[expert] = quantize(matrix, rows, columns)
    return values, scales


def dequantize(matrix: Tensor, scales: Tensor) -> Tensor:
    """Invert `quantize`. The tile size follows from the two shapes."""
    (height, width), (down, across) = matrix.shape, scales.shape
    tiles = matrix.float().reshape(down, height // down, across, width // across)
    return (tiles * scales[:, None, :, None]).reshape(height, width)
