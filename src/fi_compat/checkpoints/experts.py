"""Assembles one rank's weights, a band at a time, so that little else is ever in memory."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.checkpoints import matrix
from fi_compat.checkpoints.matrix import Matrix
from fi_compat.checkpoints.names import Block
from fi_compat.models import ModelDescription
from fi_compat.numerics import codecs, fp8, microscaling
from fi_compat.spec import Format
from fi_compat.spec.sharding import Share
from fi_compat.weights import KINDS, Weights, cutting

_LEAST_BAND = 2**17
# The types that safetensors files give to values by their width, and to each type of scale.
_STORED_VALUES = {1: "F8_E4M3", 2: "U8"}
_STORED_SCALES = {
    torch.float32: (*matrix.FLOATS, "F8_E8M0", "U8"),
    torch.uint8: ("F8_E8M0", "U8"),
    fp8.DTYPE: ("F8_E4M3",),
}


class _Job(NamedTuple):
    """A window of a stored matrix, and where it goes."""

    source: Matrix
    rows: range
    columns: range
    values: Tensor
    scales: Tensor
    band_size: int

    def window(self, rows: int, columns: int) -> tuple[slice, slice]:
        return cutting.tiles(self.rows, rows), cutting.tiles(self.columns, columns)

    def bands(self, *dtypes: str, per_byte: int = 1) -> Iterator[tuple[slice, slice, Tensor]]:
        name = self.source.name(matrix.VALUES, dtypes)
        return self.source.bands(name, per_byte, *self.window(1, per_byte), self.band_size)


def assemble(
    block: Block,
    model: ModelDescription,
    share: Share,
    format: Format,
    quantized: bool,
    device: torch.device,
) -> Weights:
    """Copy weights that are `quantized` in `format`, or quantise float ones to it."""
    kind, count, hidden = KINDS[format], len(share.experts), model.hidden_size
    gate_up, gate_up_scale = _blank(format, (count, 2), share.width, hidden, device)
    down, down_scale = _blank(format, (count,), hidden, share.width, device)
    band_size = max((gate_up.nbytes + down.nbytes) // 64, _LEAST_BAND)

    sources = [block.matrices(expert, format.values_per_byte) for expert in share.experts]
    inward, outward = (share.inner, range(hidden)), (range(hidden), share.inner)
    for index, (gate, up, out) in enumerate(sources):
        for job in (
            _Job(gate, *inward, gate_up[index, 0], gate_up_scale[index, 0], band_size),
            _Job(up, *inward, gate_up[index, 1], gate_up_scale[index, 1], band_size),
            _Job(out, *outward, down[index], down_scale[index], band_size),
        ):
            (_copy if quantized else _quantize)(job, format)

    def scalars(suffixes: tuple[str, ...]) -> Tensor:
        values = [[each.scalar(suffixes) for each in three] for three in sources]
        return torch.tensor(values, dtype=torch.float32, device=device)

    extra: dict[str, Tensor] = {}
    if format.global_scale:
        found = scalars(matrix.GLOBAL_SCALE)
        extra |= {"gate_up_global_scale": found[:, :2], "down_global_scale": found[:, 2]}
    if quantized and model.static_scales:
        found = scalars(matrix.INPUT_SCALE)
        extra |= {"input_scale": found[:, :2].amax(1), "down_input_scale": found[:, 2]}
    gate_up_scale = gate_up_scale.flatten(1, 2)
    if format.weight_scale.columns is None:
        gate_up_scale = gate_up_scale[..., 0]
        down_scale = down_scale[:, 0, 0] if format.weight_scale.is_whole else down_scale[..., 0]
    return kind(
        gate_up.flatten(1, 2),
        gate_up_scale,
        down,
        down_scale,
        **{name: scale.contiguous() for name, scale in extra.items()},
        num_experts=model.num_experts,
        expert_offset=share.experts.start,
    )


def _blank(
    format: Format, leading: tuple[int, ...], rows: int, columns: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    shape = *leading, rows, columns // format.values_per_byte
    grid = *leading, *format.weight_scale.grid(rows, columns)
    return (
        cutting.blank(shape, codecs.value_type(format), device, scale=False),
        cutting.blank(grid, codecs.scale_type(format), device, scale=True),
    )


def _copy(job: _Job, format: Format) -> None:
    per_byte, tile, held_as = format.values_per_byte, format.weight_scale, job.scales.dtype
    for rows, columns, band in job.bands(_STORED_VALUES[per_byte], per_byte=per_byte):
        job.values.view(torch.uint8)[rows, columns] = band.view(torch.uint8)
    if tile.is_whole:
        job.scales.fill_(job.source.scalar(matrix.SCALE))
        return
    name = job.source.name(matrix.SCALE, _STORED_SCALES[held_as] if tile.columns else matrix.FLOATS)
    size = tile.size(*job.source.shape)
    scales = job.source.scales(name, size)[job.window(*size)]
    if scales.element_size() == 1:
        scales = scales.view(held_as) if held_as.itemsize == 1 else microscaling.decode_e8m0(scales)
    job.scales[: len(scales), : scales.shape[1]] = scales


def _quantize(job: _Job, format: Format) -> None:
    """Round as each format's `quantize` does, given this rank's window alone."""
    job.source.check_unscaled()
    device, tile = job.values.device, format.weight_scale
    high, wide = tile.rows, tile.columns
    if high is None or wide is None:  # A scale spans bands, so they are read twice.
        largest = job.scales.new_zeros(len(job.values), 1)
        for rows, _, band in job.bands(*matrix.FLOATS):
            largest[rows] = largest[rows].maximum(band.to(device).abs().amax(1, keepdim=True))
        job.scales[:] = fp8.scale_for(largest.max() if tile.is_whole else largest)
        by_row = job.scales.expand(len(largest), 1)
        for rows, columns, band in job.bands(*matrix.FLOATS):
            job.values[rows, columns] = fp8.cast(band.to(device).float() / by_row[rows])
        return
    for rows, columns, band in job.bands(*matrix.FLOATS):
        height, width = band.shape
        padded = torch.nn.functional.pad(band.to(device), (0, -width % wide, 0, -height % high))
        values, scales = codecs.quantize(format, tile, padded)
        job.values[rows, columns] = values[:height, :width]
        top, left = rows.start // high, columns.start // wide
        job.scales[top : top + len(scales), left : left + scales.shape[1]] = scales
