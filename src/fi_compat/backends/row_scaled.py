"""Activations for the per-channel, MXFP8 and NVFP4 kernels, whose scales lie token by token."""

import torch
from torch import Tensor

from fi_compat import fp8, microscaling
from fi_compat.backends.pack import Batch, Pack, is_plain
from fi_compat.sharding import MXFP8_GROUP, NVFP4_GROUP
from fi_compat.spec import LayerSpec
from fi_compat.versions.route import Kernel, Route


def quantized(
    route: Route, spec: LayerSpec, pack: Pack, batch: Batch, row_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return values and scales as the kernel takes them, `route.rows` rows for each token."""
    if batch.x_scale is not None:
        x, scale = as_given(route, spec, batch)
        assert row_weights is None or route.kernel == "per-channel"
        return x, scale if row_weights is None else scale * row_weights
    values = _padded(batch.x.float(), route.padded_hidden or spec.hidden, route.rows)
    if row_weights is not None:
        values = values * row_weights
    if route.kernel == "per-channel":
        return fp8.quantize(values, 1, values.shape[1])
    if route.kernel == "mxfp8":
        return microscaling.quantize_mxfp8(values)
    assert pack.input_scale is not None
    return microscaling.quantize_nvfp4(values, pack.input_scale)


def as_given(route: Route, spec: LayerSpec, batch: Batch) -> tuple[Tensor, Tensor]:
    """Lay out input that is already quantised. Nothing is copied where it lies right."""
    assert batch.x_scale is not None
    x, scale = batch.x, batch.x_scale.T
    columns, scales = _widths(route.kernel, route.padded_hidden or spec.hidden)
    if not (route.rows == 1 and x.shape[1] == columns and is_plain(x) and is_plain(scale)):
        x = _padded(x.view(torch.uint8), columns, route.rows).view(x.dtype)
        scale = _padded(scale, scales, route.rows)
    return x, scale.view(fp8.DTYPE) if route.kernel == "nvfp4" else scale


def empty(kernel: Kernel, rows: int, hidden: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate what `quantized` returns."""
    columns, scales = _widths(kernel, hidden)
    dtype = torch.uint8 if kernel == "nvfp4" else fp8.DTYPE
    scale_dtype = {"mxfp8": torch.uint8, "nvfp4": fp8.DTYPE}.get(kernel, torch.float32)
    return (
        torch.empty((rows, columns), dtype=dtype, device=device),
        torch.empty((rows, scales), dtype=scale_dtype, device=device),
    )


def _widths(kernel: Kernel, hidden: int) -> tuple[int, int]:
    if kernel == "nvfp4":
        return hidden // 2, hidden // NVFP4_GROUP
    return hidden, hidden // MXFP8_GROUP if kernel == "mxfp8" else 1


def _padded(rows: Tensor, width: int, times: int) -> Tensor:
    padded = rows.new_zeros((len(rows), times, width))
    padded[..., : rows.shape[1]] = rows[:, None]
    return padded.flatten(0, 1)
