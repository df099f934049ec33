"""Repacks a checkpoint's weights for FlashInfer's kernels, once, at load."""

import torch
from torch import Tensor

from fi_compat import fp8
from fi_compat.backends import layouts
from fi_compat.backends.pack import Pack, layout_of, scale_tiles
from fi_compat.spec import BLOCK, FLASHINFER_BLOCK, FLASHINFER_PER_TENSOR, LayerSpec, round_up
from fi_compat.versions.route import ROW_SCALED, Route

# A block whose largest gate weight times up weight is below this can underflow to all zeros.
_DEAD = 1e-22


def repack(pack: Pack, spec: LayerSpec, route: Route) -> Pack:
    if route.kernel in ROW_SCALED:
        return _row_scaled(pack, spec, route)
    padded = round_up(spec.intermediate, BLOCK)
    layout = FLASHINFER_BLOCK if route.kernel == "block" else FLASHINFER_PER_TENSOR
    w1, w2 = layouts.write(pack.w1, layout, True, (2 * padded, spec.hidden)), pack.w2
    if layout.shuffle or padded != spec.intermediate:
        w2 = layouts.write(w2, layout, False, (spec.hidden, padded))

    if route.kernel == "per-tensor":
        x_scale, h_scale, gate = pack.input_scale, pack.hidden_scale, pack.s1_gate
        assert x_scale is not None and h_scale is not None and gate is not None  # noqa: PT018
        up, down = pack.s1 * x_scale[0] / h_scale, pack.s2 * h_scale
        return Pack(w1, up, w2, down, pack.bias, gate * x_scale[0], x_scale)

    blocks = padded // BLOCK, spec.hidden // BLOCK
    gate, up, down = scale_tiles(pack, spec)
    s1 = torch.cat([up.expand(-1, *blocks), gate.expand(-1, *blocks)], dim=1)
    packed = Pack(w1, s1, w2, down.expand(-1, *blocks[::-1]).contiguous(), pack.bias)
    if "zero-block-nan" in route.remedies and (dead := dead_blocks(pack, spec)).any():
        packed = _mute(packed, dead)
    return packed


def _row_scaled(pack: Pack, spec: LayerSpec, route: Route) -> Pack:
    hidden, inner = route.padded_hidden or spec.hidden, round_up(spec.intermediate, BLOCK)

    def laid_out(values: Tensor, scales: Tensor, gated: bool) -> tuple[Tensor, Tensor]:
        rows, depth = (2 * inner, hidden) if gated else (hidden, inner)
        unpadded = spec.hidden if gated else spec.intermediate

        def write(matrices: Tensor, columns: int) -> Tensor:
            return layouts.write(matrices, FLASHINFER_PER_TENSOR, gated, (rows, columns))

        values = write(values, depth * values.shape[2] // unpadded)
        if route.kernel == "per-channel":
            return values, write(scales.view(len(scales), -1, 1), 1).flatten(1)
        return values, layouts.swizzle(write(scales, depth * scales.shape[2] // unpadded))

    packed = Pack(*laid_out(pack.w1, pack.s1, True), *laid_out(pack.w2, pack.s2, False), pack.bias)
    if route.kernel == "mxfp8":
        return packed
    if route.kernel == "per-channel":
        ones = pack.s1.new_ones(spec.local_experts)
        return packed._replace(g1=ones, g1_gate=ones, g2=ones)
    x_scale, h_scale = pack.input_scale, pack.hidden_scale
    assert x_scale is not None and h_scale is not None  # noqa: PT018
    assert pack.g1 is not None and pack.g1_gate is not None and pack.g2 is not None  # noqa: PT018
    return packed._replace(
        input_scale=x_scale,
        g1=pack.g1 * x_scale[0] / h_scale,
        g1_gate=pack.g1_gate * x_scale[0],
        g2=pack.g2 * h_scale,
    )


def dead_blocks(pack: Pack, spec: LayerSpec) -> Tensor:
    """Flag [E, I / 128]: the blocks of intermediate values that are zero for every token."""
    gate_scale, up_scale, _ = scale_tiles(pack, spec)
    padding = -spec.intermediate % BLOCK
    flags = []
    for expert, stored in enumerate(pack.w1):
        # Without its sign bit, an FP8 byte orders as its magnitude does.
        magnitudes = layouts.read(stored, layout_of(spec), gated=True).view(torch.uint8) & 0x7F
        largest = magnitudes.view(len(magnitudes), -1, BLOCK).amax(-1).view(fp8.DTYPE)
        gate, up = (
            fp8.dequantize(half, scale[expert].abs()).amax(-1)
            for half, scale in zip(largest.chunk(2), (gate_scale, up_scale), strict=True)
        )
        products = torch.nn.functional.pad(gate * up, (0, padding))
        flags.append(products.view(-1, BLOCK).amax(-1) < _DEAD)
    return torch.stack(flags)


def _mute(pack: Pack, dead: Tensor) -> Pack:
    """Give dead blocks lively gate and up rows, and cancel those with zeros in `down`."""
    experts, rows, hidden = pack.w1.shape
    noise = torch.randn(2, BLOCK, hidden, generator=torch.Generator().manual_seed(0), device="cpu")
    noise = fp8.cast(noise.float()).to(pack.w1.device)
    w1 = pack.w1.view(experts, 2, rows // 2 // BLOCK, BLOCK, hidden)
    s1 = pack.s1.view(experts, 2, rows // 2 // BLOCK, -1)
    w2 = pack.w2.clone()  # It may still be the caller's.
    for expert, block in dead.nonzero().tolist():
        w1[expert, :, block] = noise
        s1[expert, :, block] = 1 / hidden
        w2.view(torch.uint8)[expert, :, block * BLOCK : (block + 1) * BLOCK] = 0
    return pack._replace(w2=w2)


def has_large_bias(pack: Pack) -> bool:
    return pack.bias is not None and bool((pack.bias.abs() > 1).any())


def has_tiny_scales(pack: Pack) -> bool:
    """Are there scales in the range reported to cost accuracy? Far smaller ones are dead."""
    if pack.s1.dtype != torch.float32:
        return False
    return any(bool(((scale > 1e-12) & (scale < 1e-7)).any()) for scale in (pack.s1, pack.s2))
