"""Reads a layer's gate, and what else its router needs."""

import torch
from torch import Tensor

from fi_compat.checkpoints.gate_names import GateNames, wrong_table
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.models.description import Model
from fi_compat.routers import HashRouter, Router


class Gate:
    def __init__(
        self, tensors: Tensors, names: GateNames, model: Model, device: torch.device
    ) -> None:
        self._tensors, self._names, self._model, self._device = tensors, names, model, device

    def matrix(self) -> Tensor:
        """Gemma's factors on the gate's input are folded in. Its RMS norm stays the caller's."""
        gate = self._floats(self._names.matrix)
        if (factors := self._vector(self._names.input_factors)) is not None:
            gate *= factors / self._model.gate_width**0.5
        return gate

    def expert_factors(self) -> Tensor | None:
        """What Gemma's router multiplies each expert's weight by."""
        return self._vector(self._names.expert_factors)

    def router(self) -> Router:
        model, name = self._model, self._names.table
        if name is None:
            return model.described.router(self._vector(self._names.bias))
        table = self._tensors.read(name)
        if ((table < 0) | (table >= model.described.num_experts)).any():
            raise wrong_table(self._tensors, name, model)
        return HashRouter(table.to(self._device, torch.int32, copy=True), model.routing.scale)

    def _vector(self, name: str | None) -> Tensor | None:
        return None if name is None else self._floats(name).flatten()

    def _floats(self, name: str) -> Tensor:
        return self._tensors.read(name).to(self._device, torch.float32, copy=True)
