"""What a backend runs on, and how it is called.

A runner holds no weights, so one runner serves every layer of the same shape, and drop-in calls
can bring their own weights each time.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fi_compat import fp8
from fi_compat.backends import layouts
from fi_compat.spec import LayerSpec, Layout
from fi_compat.weights import Mxfp8Weights, Nvfp4Weights, PerTensorFp8Weights, Weights


class Pack(NamedTuple):
    """A layer's tensors: contiguous, with fp32 scales except for the bytes of MXFP8 and NVFP4."""

    w1: Tensor
    s1: Tensor
    """Gate and up scales in the order of `w1`'s halves. Per tensor: up's alone, [E]."""
    w2: Tensor
    s2: Tensor
    bias: Tensor | None = None
    s1_gate: Tensor | None = None
    """Per tensor only, [E]."""
    input_scale: Tensor | None = None
    """Static, [1, 1]."""
    hidden_scale: Tensor | None = None
    """Static, [E]."""
    g1: Tensor | None = None
    """With `g1_gate` and `g2`, [E] factors over `s1` and `s2`: NVFP4's global scales."""
    g1_gate: Tensor | None = None
    g2: Tensor | None = None


class Batch(NamedTuple):
    """One call's input, with at least one token: either `logits`, or `ids` and `weights`."""

    x: Tensor
    """[T, H], any strides. NVFP4 bytes are [T, H / 2]."""
    x_scale: Tensor | None = None
    """Broadcasts to [H / 128, T], FlashInfer's order. None for an FP8 `x` means 1.

    For MXFP8 and NVFP4 it is uint8, [H / 32, T] or [H / 16, T].
    """
    logits: Tensor | None = None
    ids: Tensor | None = None
    weights: Tensor | None = None

    def chunk(self, tokens: slice) -> "Batch":
        x_scale = self.x_scale
        if x_scale is not None and x_scale.shape[1] > 1:
            x_scale = x_scale[:, tokens]
        logits, ids, weights = (None if each is None else each[tokens] for each in self[2:])
        return Batch(self.x[tokens], x_scale, logits, ids, weights)

    def new_output(self) -> Tensor:
        if self.x.dtype == torch.uint8:
            return self.x.new_empty((len(self.x), hidden_size(self.x)), dtype=torch.bfloat16)
        dtype = torch.bfloat16 if self.x.dtype == fp8.DTYPE else self.x.dtype
        return torch.empty(self.x.shape, dtype=dtype, device=self.x.device)


class Runner(Protocol):
    def __call__(self, pack: Pack, batch: Batch, out: Tensor | None) -> Tensor:
        """Return the layer's output, in `out` if that is given. `out` is contiguous."""


def as_stored(weights: Weights, bias: Tensor | None) -> Pack:
    """Pack weights in the checkpoint's layout, sharing their memory where it is contiguous."""
    experts = len(weights.gate_up)

    def by_expert(scale: Tensor) -> Tensor:
        return scale.detach().float().reshape(min(experts, scale.numel()), -1).expand(experts, -1)

    def by_matrix(gate_up: Tensor, down: Tensor) -> list[Tensor]:
        first, second = by_expert(gate_up), by_expert(down)
        return [each.contiguous() for each in (first[:, 0], first[:, -1], second[:, 0])]

    w1, w2 = weights.gate_up.detach().contiguous(), weights.down.detach().contiguous()
    s1, s2 = weights.gate_up_scale.detach(), weights.down_scale.detach()
    if isinstance(weights, PerTensorFp8Weights):
        gate, up, down = by_matrix(s1, s2)
        pack = Pack(w1, up, w2, down, bias, gate)
    elif isinstance(weights, Nvfp4Weights):
        gate, up, down = by_matrix(weights.gate_up_global_scale, weights.down_global_scale)
        pack = Pack(w1, s1.contiguous(), w2, s2.contiguous(), bias, g1=up, g1_gate=gate, g2=down)
    else:
        if not isinstance(weights, Mxfp8Weights):
            s1, s2 = s1.float(), s2.float()
        return Pack(w1, s1.contiguous(), w2, s2.contiguous(), bias)

    if weights.input_scale is None or weights.down_input_scale is None:
        return pack
    # All experts read one quantised input, so it takes the widest of their ranges.
    input_scale = weights.input_scale.detach().float()
    return pack._replace(
        input_scale=(input_scale if input_scale.numel() == 1 else input_scale.max()).reshape(1, 1),
        hidden_scale=by_expert(weights.down_input_scale)[:, 0].contiguous(),
    )


def hidden_size(x: Tensor) -> int:
    """A byte of NVFP4 holds two values."""
    return x.shape[-1] * (2 if x.dtype == torch.uint8 else 1)


def is_plain(x: Tensor) -> bool:
    """Can FlashInfer read it? It takes the bare pointer, whatever the strides."""
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def layout_of(spec: LayerSpec) -> Layout:
    return spec.given_layout or Layout()


def with_scales_in_order(pack: Pack, spec: LayerSpec) -> Pack:
    """Undo the shuffle of a drop-in call's per-channel scales, and fold its scalars into them."""
    if spec.format != "per-channel" or spec.given_layout is None:
        return pack
    assert pack.g1 is not None and pack.g1_gate is not None and pack.g2 is not None  # noqa: PT018
    s1, s2 = (layouts.unshuffle(each, spec.given_layout.shuffle) for each in (pack.s1, pack.s2))
    up, gate = s1[:, 0::2] * pack.g1[:, None], s1[:, 1::2] * pack.g1_gate[:, None]
    return Pack(pack.w1, torch.cat([up, gate], 1), pack.w2, s2 * pack.g2[:, None], pack.bias)


def scale_tiles(pack: Pack, spec: LayerSpec) -> tuple[Tensor, Tensor, Tensor]:
    """View the gate, up and down scales of an FP8 format as [E, tiles down, tiles across]."""
    if pack.s1_gate is not None:
        return pack.s1_gate[:, None, None], pack.s1[:, None, None], pack.s2[:, None, None]
    s1, s2 = (scale if scale.ndim == 3 else scale[..., None] for scale in (pack.s1, pack.s2))
    first, second = s1.chunk(2, dim=1)
    return (second, first, s2) if layout_of(spec).up_first else (first, second, s2)
