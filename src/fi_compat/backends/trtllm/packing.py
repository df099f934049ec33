"""Repacks a checkpoint's weights for FlashInfer's kernels, once, at load, and undoes that."""

import torch
from torch import Tensor

from fi_compat.backends.trtllm import weight_scans
from fi_compat.errors import InputError
from fi_compat.numerics import codecs, fp8
from fi_compat.spec import BLOCK, LayerSpec, Layout, parts, round_up
from fi_compat.spec.activations import halves
from fi_compat.tensors import ExpertTensors, Projection, is_capturing, layouts, present
from fi_compat.tensors.scale_factors import fp32_scales
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.remedies import Remedy
from fi_compat.weights import calibration

_LEAST_UNIT = 1e-25
"""A dead expert's scale may be zero, and its terms are divided by it."""


class _Matrix:
    """Moves one projection between the checkpoint's layout and the kernel's, which is padded."""

    def __init__(self, spec: LayerSpec, setup: CallSetup, first: bool, inner: int = 0) -> None:
        hidden = setup.padded_hidden or spec.hidden
        inner = inner or round_up(spec.intermediate, BLOCK)
        self._size = (spec.first_rows, spec.hidden) if first else (spec.hidden, spec.intermediate)
        self._padded = (halves(spec.activation) * inner, hidden) if first else (hidden, inner)
        self._format, self._kernel, self._layout = spec.format, setup.kernel, setup.layout
        self._gated = first and spec.activation.gated
        self._swizzles = codecs.scale_type(spec.format).itemsize == 1

    def packed(self, stored: Projection) -> Projection:
        if stored.bias is not None:
            stored = stored._replace(raw_bias=self._write(stored.bias[..., None], 1)[..., 0])
        stored = stored._replace(raw_beta=stored.beta, raw_limit=stored.limit)
        values = self._write(stored.values, self._padded[1] // self._format.values_per_byte)
        if not self._kernel.row_scaled:
            return stored._replace(values=values)
        by_row = present(stored.scale).view(len(values), self._size[0], -1)
        scale = self._write(by_row, self._format.weight_scale.grid(*self._padded)[1])
        scale = layouts.swizzle(scale) if self._swizzles else scale.flatten(1)
        return stored._replace(values=values, scale=scale)

    def unpacked(self, loaded: Projection) -> Projection:
        values = self._read(loaded.values, self._size[1] // self._format.values_per_byte)
        scale = loaded.scale
        if self._kernel.row_scaled:
            by_row = (
                layouts.unswizzle(present(scale)) if self._swizzles else present(scale)[..., None]
            )
            scale = self._read(by_row, self._format.weight_scale.grid(*self._size)[1])
            scale = scale if self._swizzles else scale.flatten(1)
        elif self._format.weight_scale.is_whole:
            scale = None
        elif self._gated:
            scale = torch.cat(present(scale).chunk(2, dim=1)[::-1], dim=1)
        derived = "output_scale", "gate_output_scale", "raw_bias", "raw_beta", "raw_limit"
        return loaded._replace(values=values, scale=scale, **dict.fromkeys(derived))

    def _write(self, matrices: Tensor, columns: int) -> Tensor:
        return layouts.write(matrices, self._layout, self._gated, (self._padded[0], columns))

    def _read(self, matrices: Tensor, columns: int) -> Tensor:
        return layouts.unwrite(matrices, self._layout, self._gated, (self._size[0], columns))


def repack(
    stored: ExpertTensors, spec: LayerSpec, setup: CallSetup, inner: int = 0
) -> ExpertTensors:
    """`inner` is the intermediate size to pad to, by default whole blocks."""
    first = _Matrix(spec, setup, first=True, inner=inner).packed(stored.first)
    second = _Matrix(spec, setup, first=False, inner=inner).packed(stored.second)
    if "first.output_scale" in setup.kernel.scales.values():
        first, second = _with_output_scales(first, second, spec)
    if not setup.kernel.block_scaled:
        return stored._replace(first=first, second=second)

    blocks = parts(spec.intermediate, BLOCK), spec.hidden // BLOCK
    gate, up, down = fp32_scales(stored, spec)
    first = first._replace(scale=torch.cat([up.expand(-1, *blocks), gate.expand(-1, *blocks)], 1))
    second = second._replace(scale=down.expand(-1, *blocks[::-1]).contiguous())
    if stored.first.scale is None:  # Each block now has its matrix's scale.
        first = first._replace(global_scale=None, gate_global_scale=None)
        second = second._replace(global_scale=None)
    if Remedy.CLEAR_ZEROS in setup.remedies:
        _mute(first, second, setup.layout, weight_scans.dead_blocks(stored, spec))
    return stored._replace(first=first, second=second)


def muted_experts(stored: ExpertTensors, spec: LayerSpec, setup: CallSetup) -> list[int]:
    if Remedy.CLEAR_ZEROS not in setup.remedies:
        return []
    experts: list[int] = weight_scans.dead_blocks(stored, spec).any(1).nonzero()[:, 0].tolist()
    return experts


def unpack(loaded: ExpertTensors, spec: LayerSpec, setup: CallSetup) -> ExpertTensors:
    first, second = loaded.first, loaded.second
    if setup.kernel.block_scaled and spec.format.weight_scale.is_whole:
        up, gate = (half[:, 0, 0].contiguous() for half in present(first.scale).chunk(2, dim=1))
        first = first._replace(global_scale=up, gate_global_scale=gate)
        second = second._replace(global_scale=present(second.scale)[:, 0, 0].contiguous())
    return loaded._replace(
        first=_Matrix(spec, setup, first=True).unpacked(first),
        second=_Matrix(spec, setup, first=False).unpacked(second),
    )


def _with_output_scales(
    first: Projection, second: Projection, spec: LayerSpec
) -> tuple[Projection, Projection]:
    if first.input_scale is None or second.input_scale is None:  # Scaled token by token.
        ones = first.values.new_ones(len(first.values), dtype=torch.float32)
        first = first._replace(output_scale=ones, gate_output_scale=ones)
        return first, second._replace(output_scale=ones)
    if not is_capturing(first.values.device):
        _check_calibrated("input_scale", first.input_scale, spec)
        _check_calibrated("down_input_scale", second.input_scale, spec)
    up = present(first.global_scale) * first.input_scale[0]
    gate = present(first.gate_global_scale) * first.input_scale[0]
    down = present(second.global_scale) * second.input_scale
    if spec.terms:
        gate, up, down = (each.clamp_min(_LEAST_UNIT) for each in (gate, up, down))
        first, second = _in_units(first, gate, up, spec), _in_units(second, down, down, spec)
    after = (up if spec.activation.gated else 1) / present(second.input_scale)
    first = first._replace(output_scale=after, gate_output_scale=gate)
    return first, second._replace(output_scale=down)


def _check_calibrated(name: str, scale: Tensor, spec: LayerSpec) -> None:
    """Only these kernels use the input scales, so another backend can still run the layer."""
    if calibration.holds_nothing(scale, spec.format).any():
        raise InputError(
            f"{name} is {scale.min():.3g} for experts whose weights are not zero, and no other has "
            "a scale to go by, so FlashInfer would lose their output. Calibrate them again, or "
            'prepare the layer with backend="triton" or without input scales.'
        )


def _in_units(packed: Projection, gate: Tensor, up: Tensor, spec: LayerSpec) -> Projection:
    """Divide the terms by what one unit of the GEMM's sums is worth."""
    bias, beta, limit = packed.raw_bias, packed.raw_beta, packed.raw_limit
    if bias is not None:
        rows = bias.shape[1]
        places = layouts.stored_rows(kernels.for_layer(spec).layout, rows, True, bias.device)
        is_gate = places.argsort() < rows // 2
        bias = bias / torch.where(is_gate, gate[:, None], up[:, None])
    return packed._replace(
        raw_bias=bias,
        raw_beta=None if beta is None else beta / up,
        raw_limit=None if limit is None else limit / gate,
    )


def _mute(first: Projection, second: Projection, layout: Layout, dead: Tensor) -> None:
    """Write noise into `first`'s dead blocks, and into `second` the zeros that cancel it.

    Shuffling keeps each row within its block.
    """
    if not dead.any():
        return
    gate_up = layouts.as_blocked(first.values, layout)
    down = layouts.as_blocked(second.values.view(torch.uint8), layout)
    steps = gate_up.shape[1]
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(steps, 2, BLOCK, BLOCK, generator=generator, device="cpu")
    noise = fp8.cast(noise.float()).to(first.values.device)
    values = torch.unflatten(gate_up, 2, (2, -1, BLOCK))
    scales = present(first.scale).view(len(gate_up), 2, -1, steps)
    for expert, block in dead.nonzero().tolist():
        values[expert, :, :, block] = noise
        scales[expert, :, block] = 1 / (steps * BLOCK)
        down[expert, block] = 0
