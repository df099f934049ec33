"""The reference backend: fp32 PyTorch on dequantised weights. The oracle, and the CPU path."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fi_compat import fp8, selection
from fi_compat.backends import layouts
from fi_compat.backends.pack import Batch, Pack, layout_of, scale_tiles
from fi_compat.spec import LayerSpec


@dataclass(frozen=True)
class ReferenceRunner:
    spec: LayerSpec
    round_hidden: bool = False
    """Round the intermediate values with the static scale, as the per-tensor kernel does."""

    def __call__(self, pack: Pack, batch: Batch, out: Tensor | None) -> Tensor:
        with torch.autocast(batch.x.device.type, enabled=False):
            total = self._in_fp32(pack, batch)
        return (batch.new_output() if out is None else out).copy_(total)

    def _in_fp32(self, pack: Pack, batch: Batch) -> Tensor:
        spec, layout = self.spec, layout_of(self.spec)
        weights, ids = chosen(spec, pack, batch)
        local = ids.long() - spec.expert_offset
        x = batch.x.float() if batch.x_scale is None else fp8.dequantize(batch.x, batch.x_scale.T)
        gate_scale, up_scale, down_scale = scale_tiles(pack, spec)

        total = torch.zeros_like(x)
        for expert in torch.unique(local[(local >= 0) & (local < spec.local_experts)]).tolist():
            tokens, places = (local == expert).nonzero(as_tuple=True)
            weight = weights[tokens, places, None].float()
            inputs = x[tokens] * weight if spec.routing.weight_on_input else x[tokens]
            gate, up = layouts.read(pack.w1[expert], layout, gated=True).chunk(2)
            down = layouts.read(pack.w2[expert], layout, gated=False)

            hidden = torch.nn.functional.silu(inputs @ fp8.dequantize(gate, gate_scale[expert]).T)
            hidden = hidden * (inputs @ fp8.dequantize(up, up_scale[expert]).T)
            if self.round_hidden:
                step = 1.0 if pack.hidden_scale is None else pack.hidden_scale[expert]
                hidden = fp8.cast(hidden / step).float() * step
            result = hidden @ fp8.dequantize(down, down_scale[expert]).T
            total.index_add_(0, tokens, result if spec.routing.weight_on_input else result * weight)
        return total


def chosen(spec: LayerSpec, pack: Pack, batch: Batch) -> tuple[Tensor, Tensor]:
    """Return the batch's weights and ids, routing its logits if it has none."""
    if batch.logits is not None:
        return selection.select(spec.routing, batch.logits, pack.bias)
    assert batch.weights is not None
    assert batch.ids is not None
    return batch.weights, batch.ids
