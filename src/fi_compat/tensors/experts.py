"""A layer's weights, as every backend takes them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.numerics import codecs
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import terms_of
from fi_compat.weights import Weights, format_of, scales_of


class Projection(NamedTuple):
    """One of the two matrices of every local expert. All tensors are contiguous.

    A weight is its value, times its tile's `scale`, times its matrix's `global_scale`. In the
    first projection the gate's rows and the up rows count as two matrices. Where there is no
    gate, the rows take the gate's fields, since the activation is applied to them.
    """

    values: Tensor
    """[E, rows, columns], in the layer's or the kernel's layout."""
    scale: Tensor | None = None
    """By tile, in the order of the rows. None where a matrix has only a global scale."""
    global_scale: Tensor | None = None
    """[E], in fp32. In the first projection, that of the up rows."""
    gate_global_scale: Tensor | None = None
    input_scale: Tensor | None = None
    """The calibrated scale of this GEMM's input: [1, 1] for the first, and [E] for the second."""
    output_scale: Tensor | None = None
    """[E], for FlashInfer: `global_scale` x `input_scale`, over the next GEMM's `input_scale`."""
    gate_output_scale: Tensor | None = None
    """[E], for FlashInfer: `gate_global_scale` x `input_scale`."""
    bias: Tensor | None = None
    """[E, rows], in the checkpoint's order. This and the next three are the terms, in fp32."""
    alpha: Tensor | None = None
    beta: Tensor | None = None
    limit: Tensor | None = None
    raw_bias: Tensor | None = None
    """For FlashInfer, which applies terms before the output scales, and in the rows' layout."""
    raw_beta: Tensor | None = None
    raw_limit: Tensor | None = None


class ExpertTensors(NamedTuple):
    first: Projection
    second: Projection
    router_bias: Tensor | None = None
    expert_map: Tensor | None = None
    """[num_experts], in int32: each expert's place among the local ones, or -1."""

    @property
    def device(self) -> torch.device:
        return self.first.values.device

    def flat(self) -> list[Tensor | None]:
        return [*self.first, *self.second, self.router_bias, self.expert_map]

    @classmethod
    def from_flat(cls, tensors: Sequence[Tensor | None]) -> "ExpertTensors":
        count = len(Projection._fields)
        first, second = Projection._make(tensors[:count]), Projection._make(tensors[count:-2])
        return cls(first, second, *tensors[-2:])

    def of_experts(self, experts: slice) -> "ExpertTensors":
        """Views of some of the experts. What is not by local expert stays whole."""
        first, second = (
            Projection._make(None if each is None else each[experts] for each in projection)
            for projection in (self.first, self.second)
        )
        first = first._replace(input_scale=self.first.input_scale)
        return self._replace(first=first, second=second)

    def places_of(self, ids: Tensor, spec: LayerSpec) -> Tensor:
        """Return each id's place among the local experts, or -1."""
        if self.expert_map is None:
            places, count = ids.long() - spec.expert_offset, spec.local_experts
            return places.masked_fill((places < 0) | (places >= count), -1)
        known = ids.long().clamp(0, spec.num_experts - 1)
        return self.expert_map[known].long().masked_fill(known != ids, -1)


def as_stored(
    weights: Weights, bias: Tensor | None, expert_map: Tensor | None = None
) -> ExpertTensors:
    """Take weights in the checkpoint's layout, sharing their memory where it is contiguous."""
    format, scales, experts = format_of(weights), scales_of(weights), len(weights.gate_up)

    def by_expert(name: str, column: int = 0) -> Tensor:
        scale = scales[name].detach().float()
        table = scale.reshape(min(experts, scale.numel()), -1).expand(experts, -1)
        return table[:, column].contiguous()

    def projection(name: str, values: Tensor, gated: bool) -> Projection:
        made, whole = Projection(values.detach().contiguous()), f"{name}_scale"
        if (row_bias := getattr(weights, f"{name}_bias")) is not None:
            made = made._replace(bias=row_bias.detach().float().contiguous())
        if not format.weight_scale.is_whole:
            tiles = scales[whole].detach().to(codecs.scale_type(format))
            made, whole = made._replace(scale=tiles.contiguous()), f"{name}_global_scale"
        if whole not in scales:
            return made
        gate = by_expert(whole, 0) if gated else None
        return made._replace(global_scale=by_expert(whole, -1), gate_global_scale=gate)

    first = projection("gate_up", weights.gate_up, gated=True)
    for name, value in terms_of(weights.activation).items():
        term = torch.full((experts,), value, dtype=torch.float32, device=first.values.device)
        first = first._replace(**{name: term})
    second = projection("down", weights.down, gated=False)
    if "input_scale" in scales:
        # All experts read one quantised input, so it takes the widest of their ranges.
        given = scales["input_scale"].detach().float()
        widest = given if given.numel() == 1 else given.max()
        first = first._replace(input_scale=widest.reshape(1, 1))
        second = second._replace(input_scale=by_expert("down_input_scale"))
    return ExpertTensors(first, second, bias, expert_map)


def present(tensor: Tensor | None) -> Tensor:
    """Narrow the type of a field that the layer's format always has."""
    assert tensor is not None
    return tensor
