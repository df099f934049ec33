"""Activations for the per-channel and microscaled kernels, whose scales lie token by token."""

import torch
from torch import Tensor

from fi_compat.numerics import codecs
from fi_compat.spec import Format, LayerSpec
from fi_compat.tensors import Batch, ExpertTensors, is_plain, present
from fi_compat.versions.trtllm.call_setup import CallSetup


def quantized(
    setup: CallSetup,
    spec: LayerSpec,
    tensors: ExpertTensors,
    batch: Batch,
    row_weights: Tensor | None,
) -> tuple[Tensor, Tensor | None]:
    """Return values and scales as the kernel takes them, `setup.rows` rows for each token."""
    if batch.x_scale is not None or spec.float_input:
        x, scale = as_given(setup, spec, batch)
        if row_weights is None:
            return x, scale
        assert present(scale).dtype == torch.float32
        return x, present(scale) * row_weights
    values = _padded(batch.x.float(), setup.padded_hidden or spec.hidden, setup.rows)
    if row_weights is not None:
        values = values * row_weights
    static = tensors.first.input_scale
    tile = spec.format.input_scale
    return codecs.quantize(spec.format.input, tile, values, 1.0 if static is None else static)


def as_given(setup: CallSetup, spec: LayerSpec, batch: Batch) -> tuple[Tensor, Tensor | None]:
    """Lay out input that is not to be quantised. Nothing is copied where it lies right."""
    if spec.float_input:
        lies_right = setup.rows == 1 and is_plain(batch.x)
        return batch.x if lies_right else _padded(batch.x, spec.hidden, setup.rows), None
    x, scale = batch.x, present(batch.x_scale).T
    columns, scales = _widths(spec.format.input, setup.padded_hidden or spec.hidden)
    if not (setup.rows == 1 and x.shape[1] == columns and is_plain(x) and is_plain(scale)):
        x = _padded(x.view(torch.uint8), columns, setup.rows).view(x.dtype)
        scale = _padded(scale, scales, setup.rows)
    return x, scale.view(codecs.scale_type(spec.format))


def empty(format: Format, rows: int, hidden: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate what `quantized` returns."""
    columns, scales = _widths(format, hidden)
    return (
        torch.empty((rows, columns), dtype=codecs.value_type(format), device=device),
        torch.empty((rows, scales), dtype=codecs.scale_type(format), device=device),
    )


def _widths(format: Format, hidden: int) -> tuple[int, int]:
    return hidden // format.values_per_byte, format.input_scale.grid(1, hidden)[1]


def _padded(rows: Tensor, width: int, times: int) -> Tensor:
    padded = rows.new_zeros((len(rows), times, width))
    padded[..., : rows.shape[1]] = rows[:, None]
    return padded.flatten(0, 1)
