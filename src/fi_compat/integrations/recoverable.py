"""A prepared layer that can give its weights back, without keeping a second copy of them."""

import dataclasses

import torch
from torch import Tensor

from fi_compat.layer import Layer
from fi_compat.layer.preparation import bind_weights
from fi_compat.routers import Router
from fi_compat.weights import Weights

_MATRICES = "gate_up", "down"


class RecoverableLayer:
    def __init__(self, weights: Weights, router: Router, backend: str) -> None:
        self._bound = bind_weights(weights, router, backend)
        self.layer = Layer(self._bound, router)
        self._kind = type(weights)
        self._fields = {
            each.name: getattr(weights, each.name) for each in dataclasses.fields(weights)
        }
        originals = [self._fields.pop(name) for name in _MATRICES]
        self._shapes = [each.shape for each in originals]
        loaded = self._bound.tensors.first.values, self._bound.tensors.second.values
        self.is_repacked = any(
            ours.data_ptr() != theirs.data_ptr()
            for ours, theirs in zip(loaded, originals, strict=True)
        )
        # An expert that a workaround has altered is kept as it was, on the host.
        self._altered: dict[int, list[Tensor]] = {}
        for expert in range(len(weights.down) if self.is_repacked else 0):
            before = [each[expert].view(torch.uint8) for each in originals]
            if not all(map(torch.equal, before, self._unloaded(expert))):
                self._altered[expert] = [each.to("cpu", copy=True) for each in before]

    def weights(self) -> Weights:
        """Return what the layer was prepared from, bit for bit."""
        gate_up, down = self._bound.tensors.first.values, self._bound.tensors.second.values
        if self.is_repacked:
            gate_up, down = gate_up.new_empty(self._shapes[0]), down.new_empty(self._shapes[1])
            for expert in range(len(down)):
                first, second = self._altered.get(expert) or self._unloaded(expert)
                gate_up.view(torch.uint8)[expert], down.view(torch.uint8)[expert] = first, second
        return self._kind(gate_up=gate_up, down=down, **self._fields)

    def _unloaded(self, expert: int) -> list[Tensor]:
        """One expert at a time, so that the device never holds the layer twice at load."""
        executor, one = (
            self._bound.executor,
            self._bound.tensors.of_experts(slice(expert, expert + 1)),
        )
        first, second, _ = executor.backend.unload(executor.choice.assessment, executor.spec, one)
        return [first.values[0].view(torch.uint8), second.values[0].view(torch.uint8)]
