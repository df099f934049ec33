"""Assembles one rank's weights, a band at a time, so that little else is ever in memory."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_compat.checkpoints import matrix
from fi_compat.checkpoints.matrix import Matrix
from fi_compat.checkpoints.names import Block
from fi_compat.errors import InputError
from fi_compat.models.description import Model
from fi_compat.models.quantization import Scheme
from fi_compat.numerics import codecs, fp8, microscaling
from fi_compat.spec import Format
from fi_compat.spec.activations import Activation, halves
from fi_compat.spec.layer import wants_one_scale
from fi_compat.spec.sharding import Share
from fi_compat.weights import KINDS, Weights, calibration, format_of, slicing

_LEAST_BAND = 2**17


class _Job(NamedTuple):
    """A window of a stored matrix, and where it goes."""

    source: Matrix
    rows: range
    columns: range
    values: Tensor
    scales: Tensor
    band_size: int

    def window(self, rows: int, columns: int) -> tuple[slice, slice]:
        return slicing.tiles(self.rows, rows), slicing.tiles(self.columns, columns)

    def bands(self, *dtypes: str, per_byte: int = 1) -> Iterator[tuple[slice, slice, Tensor]]:
        name = self.source.name(matrix.VALUES, dtypes)
        return self.source.bands(name, per_byte, *self.window(1, per_byte), self.band_size)


def assemble(
    block: Block,
    model: Model,
    activation: Activation,
    share: Share,
    scheme: Scheme,
    quantized: bool,
    device: torch.device,
) -> Weights:
    """Copy weights that are `quantized` in the scheme's format, or quantise float ones to it."""
    format = scheme.format
    count, hidden = len(share.experts), model.described.hidden_size
    gate_up, gate_up_scale = _blank(
        format, (count, halves(activation)), share.width, hidden, device
    )
    down, down_scale = _blank(format, (count,), hidden, share.width, device)
    band_size = max((gate_up.nbytes + down.nbytes) // 64, _LEAST_BAND)

    per_byte = format.values_per_byte if quantized else 1
    sources = [block.matrices(expert, per_byte) for expert in share.experts]
    inward, outward = (share.inner, range(hidden)), (range(hidden), share.inner)
    for index, (*first, out) in enumerate(sources):
        parts = zip(first, gate_up[index], gate_up_scale[index], strict=True)
        for job in (
            *(_Job(each, *inward, values, scales, band_size) for each, values, scales in parts),
            _Job(out, *outward, down[index], down_scale[index], band_size),
        ):
            (_copy if quantized else _quantize)(job, format)

    extra: dict[str, Any] = {}
    if format.global_scale:
        found = [[each.scalar(matrix.GLOBAL_SCALE) for each in expert] for expert in sources]
        whole = torch.tensor(found, dtype=torch.float32, device=device)
        # Quantisers divide by the zero scale of an empty matrix, which leaves NaN in its groups.
        gate_up_scale.view(torch.uint8)[whole[:, :-1] == 0] = 0
        down_scale.view(torch.uint8)[whole[:, -1] == 0] = 0
        extra["gate_up_global_scale"] = _joined(whole[:, :-1], format, activation)
        extra["down_global_scale"] = whole[:, -1].contiguous()
    if model.family.expert_biases:
        extra |= _biases(sources, share, device)
    gate_up_scale = gate_up_scale.flatten(1, 2)
    if format.weight_scale.columns is None:
        gate_up_scale = gate_up_scale[..., 0]
        down_scale = down_scale[:, 0, 0] if format.weight_scale.is_whole else down_scale[..., 0]
    if format.weight_scale.is_whole:
        gate_up_scale = _joined(gate_up_scale, format, activation)
    weights = KINDS[format](
        gate_up.flatten(1, 2),
        gate_up_scale,
        down,
        down_scale,
        **extra,
        num_experts=model.described.num_experts,
        expert_offset=share.experts.start,
        activation=activation,
    )
    return _with_input_scales(weights, sources) if scheme.static else weights


def _joined(both: Tensor, format: Format, activation: Activation) -> Tensor:
    """Gate's and up's scales, as one where they are equal and FlashInfer can only take one."""
    is_one = wants_one_scale(format, activation) and torch.equal(both[:, 0], both[:, 1])
    return (both[:, :1] if is_one else both).contiguous()


def _with_input_scales(weights: Weights, sources: list[list[Matrix]]) -> Weights:
    """Calibration may give no scale to an expert that is silent."""
    found = torch.zeros(len(sources), len(sources[0]), dtype=torch.float32, device="cpu")
    for place, expert in enumerate(sources):
        for part, each in enumerate(expert):
            if each.has(matrix.INPUT_SCALE):
                found[place, part] = each.scalar(matrix.INPUT_SCALE)
            elif not calibration.is_dead(weights, place):
                raise each.missing(matrix.INPUT_SCALE)
    found = found.to(weights.down.device)
    scales: dict[str, Any] = {
        "input_scale": found[:, :-1].amax(1),
        "down_input_scale": found[:, -1].contiguous(),
    }
    return calibration.mended(dataclasses.replace(weights, **scales))


def _biases(sources: list[list[Matrix]], share: Share, device: torch.device) -> dict[str, Tensor]:
    def own(whole: Tensor) -> Tensor:
        mine = whole[share.inner.start : share.inner.stop].float()
        return torch.nn.functional.pad(mine, (0, share.width - len(mine)))

    first = [torch.cat([own(each.bias()) for each in expert[:-1]]) for expert in sources]
    second = torch.stack([expert[-1].bias().float() for expert in sources])
    # The ranks' outputs are summed, so only the first of a TP group keeps the second bias.
    second = second.zero_() if share.inner.start else second
    return {"gate_up_bias": torch.stack(first).to(device), "down_bias": second.to(device)}


def with_factors(weights: Weights, factors: Tensor, origin: str) -> Weights:
    """Multiply each expert's output by its factor, through the scales of its second matrix."""
    format = format_of(weights)
    name = "down_global_scale" if format.global_scale else "down_scale"
    scale = getattr(weights, name)
    if not (factors >= 0).all():
        raise InputError(f"{origin}: per_expert_scale has {factors.min()}; expected 0 or more.")
    mine = factors[weights.expert_offset :][: len(scale)]
    scaled: dict[str, Any] = {name: scale * mine.view(-1, *[1] * (scale.ndim - 1))}
    return dataclasses.replace(weights, **scaled)


def _blank(
    format: Format, leading: tuple[int, ...], rows: int, columns: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    shape = *leading, rows, columns // format.values_per_byte
    grid = *leading, *format.weight_scale.grid(rows, columns)
    return (
        slicing.blank(shape, codecs.value_type(format), device, scale=False),
        slicing.blank(grid, codecs.scale_type(format), device, scale=True),
    )


def _copy(job: _Job, format: Format) -> None:
    per_byte, tile, held_as = format.values_per_byte, format.weight_scale, job.scales.dtype
    for rows, columns, band in job.bands(*matrix.STORED_VALUES[per_byte], per_byte=per_byte):
        job.values.view(torch.uint8)[rows, columns] = band.view(torch.uint8)
    if tile.is_whole:
        job.scales.fill_(job.source.scalar(matrix.SCALE))
        return
    scales = job.source.scales(format)[job.window(*tile.size(*job.source.shape))]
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
        stored = slicing.tiles(range(columns.start, columns.stop), format.values_per_byte)
        job.values[rows, stored] = values[:height, : stored.stop - stored.start]
        top, left = rows.start // high, columns.start // wide
        job.scales[top : top + len(scales), left : left + scales.shape[1]] = scales
