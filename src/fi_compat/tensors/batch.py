"""One call's input."""

from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.numerics import fp8
from fi_compat.routers import selection
from fi_compat.spec import Format, LayerSpec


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

    def take(self, tokens: Tensor) -> "Batch":
        """Copy the tokens at these places."""
        x = self.x.view(torch.uint8)[tokens].view(self.x.dtype)
        x_scale = None if self.x_scale is None else self.x_scale[:, tokens].contiguous()
        return Batch(x, x_scale, *(None if each is None else each[tokens] for each in self[2:]))

    def repeated(self, times: int, format: Format) -> "Batch":
        """Give each token's input that many rows in turn, and leave the routing out."""
        x = self.x[:, None].expand(-1, times, -1).contiguous().flatten(0, 1)
        x_scale = self.x_scale
        if x_scale is not None and not format.input_scale.is_whole:
            x_scale = x_scale.repeat_interleave(times, 1)
        return Batch(x, x_scale)

    def detached(self) -> "Batch":
        if not any(each is not None and each.requires_grad for each in self):
            return self
        return Batch._make(None if each is None else each.detach() for each in self)

    def new_output(self) -> Tensor:
        if self.x.dtype == torch.uint8:
            return self.x.new_empty((len(self.x), hidden_size(self.x)), dtype=torch.bfloat16)
        dtype = torch.bfloat16 if self.x.dtype == fp8.DTYPE else self.x.dtype
        return torch.empty(self.x.shape, dtype=dtype, device=self.x.device)

    def choice(self, spec: LayerSpec, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weights and ids, routing the logits if there are none."""
        if self.logits is not None:
            return selection.select(spec.routing, self.logits, bias)
        assert self.weights is not None
        assert self.ids is not None
        return self.weights, self.ids


def hidden_size(x: Tensor) -> int:
    """A byte of NVFP4 holds two values."""
    return x.shape[-1] * (2 if x.dtype == torch.uint8 else 1)
