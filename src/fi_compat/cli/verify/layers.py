"""One rank's weights and router: read from a checkpoint, or random ones of a model's shape."""

from typing import Protocol, cast

import torch
from torch import Tensor

from fi_compat import routers
from fi_compat.checkpoints.loading import load_layer
from fi_compat.cli.verify.messages import Model
from fi_compat.numerics import activations
from fi_compat.routers import Router
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.spec.activations import BIASES, Activation, terms_of
from fi_compat.spec.layer import wants_one_scale
from fi_compat.spec.sharding import Ranks
from fi_compat.weights import KINDS, Weights, scales_of

_EXPERTS_AT_ONCE = 8
_INPUT_RANGE = 14
_TERMS = {"alpha": 1.702, "beta": 1.0, "limit": 1.5}
"""A model's own limit would seldom be reached by the trials' values."""


class _Quantizer(Protocol):
    def quantize(self, gate_up: Tensor, down: Tensor, *, activation: Activation) -> Weights: ...


class Layers:
    """Remembers the last random experts, which the ranks of one TP group cut up."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._random: dict[tuple[LayerSpec, range], Weights] = {}

    def of(self, model: Model, ranks: Ranks) -> tuple[Weights, Router]:
        spec, device = model.spec, self._device
        key = spec, ranks.experts(spec.num_experts)
        if key not in self._random:
            self._random.clear()
        if model.layer is not None:
            return load_layer(model.name, model.layer, device=device, **vars(ranks))[:2]
        if key not in self._random:
            self._random[key] = _random_weights(*key, device)
        bias = None
        if spec.routing.bias:  # In fp32, as checkpoints have it.
            generator = torch.Generator().manual_seed(0)
            bias = 0.2 * torch.rand(spec.num_experts, generator=generator) - 0.1
        weights = self._random[key].shard(ranks.tp_rank, ranks.tp_size)
        return weights, routers.build(spec.routing, bias)


def _random_weights(spec: LayerSpec, experts: range, device: torch.device) -> Weights:
    """Quantise a few experts at a time, so that the layer is never held in floats."""
    generator = torch.Generator(device).manual_seed(experts.start)
    kind, whole = KINDS[spec.format], dict[str, Tensor]()
    activation = spec.activation(**{name: _TERMS[name] for name in spec.terms & _TERMS.keys()})
    for start in range(0, len(experts), _EXPERTS_AT_ONCE):
        count = min(_EXPERTS_AT_ONCE, len(experts) - start)
        gate_up = _uneven(generator, count, spec.first_rows, spec.hidden)
        down = _uneven(generator, count, spec.hidden, spec.intermediate)
        part = cast(_Quantizer, kind).quantize(gate_up, down, activation=activation)
        tensors = {"gate_up": part.gate_up, "down": part.down, **scales_of(part)}
        if wants_one_scale(spec.format, activation):  # The weights are random, so any will do.
            tensors[spec.format.matrix_scale] = tensors[spec.format.matrix_scale][:, :1]
        if spec.static_scales:
            tensors |= _calibrated(spec, activation, gate_up, generator)
        for name, matrices in zip(BIASES, (gate_up, down), strict=True):
            if name in spec.terms:
                tensors[name] = 0.25 * _uneven(generator, count, matrices.shape[1], 1)[..., 0]
        for name, values in tensors.items():
            if name not in whole:
                whole[name] = values.new_empty((len(experts), *values.shape[1:]))
            whole[name][start : start + count] = values
    return kind(
        **whole, num_experts=spec.num_experts, expert_offset=experts.start, activation=activation
    )


def _calibrated(
    spec: LayerSpec, activation: Activation, gate_up: Tensor, generator: torch.Generator
) -> dict[str, Tensor]:
    """The trials' tokens are sized by the input scale. With this one their values are near 1."""
    largest = spec.format.largest
    x = 1.5 * torch.randn(spec.hidden, 32, generator=generator, device=generator.device)
    inner = activations.apply(spec.activation, (gate_up @ x).mT, **terms_of(activation))
    widest = inner.abs().amax((1, 2))
    return {
        "input_scale": torch.full_like(widest, _INPUT_RANGE / largest),
        "down_input_scale": widest / largest,
    }


def _uneven(generator: torch.Generator, experts: int, rows: int, columns: int) -> Tensor:
    """Give each expert and each block a size of its own, so that a misplaced scale shows."""
    device = generator.device

    def sizes(*shape: int) -> Tensor:
        return torch.exp2(torch.rand(experts, *shape, generator=generator, device=device) - 0.5)

    tiles = sizes(-(-rows // BLOCK), 1, -(-columns // BLOCK), 1) * sizes(1, 1, 1, 1)
    shape = experts, tiles.shape[1], BLOCK, tiles.shape[3], BLOCK
    values = torch.randn(shape, generator=generator, device=device).mul_(tiles / columns**0.5)
    return values.flatten(3).flatten(1, 2)[:, :rows, :columns]
