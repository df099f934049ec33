"""Reads a layer's gate, and what else its router needs."""

import torch
from torch import Tensor

from fi_compat.checkpoints import matrix
from fi_compat.checkpoints.names import Block
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError
from fi_compat.models.description import Model
from fi_compat.routers import HashRouter, Router

_GATE = tuple(
    f"{module}.weight"
    for module in "gate router router.layer router.gate router.proj gate.wg moe.gate".split()  # noqa: SIM905
)
_STEERING = (
    *(
        f"{owner}e_score_correction_bias"
        for owner in ("gate.", "", "experts.", "moe_statics.", "gate.moe_statics.")
    ),
    *(f"{owner}expert_bias" for owner in ("", "gate.", "moe.router.")),
    "moe.router_bias",
)
_LINEAR = "router.bias", "gate.bias"
_TABLE = ("gate.tid2eid",)
_INPUT_FACTORS, _EXPERT_FACTORS = ("router.scale",), ("router.per_expert_scale",)


class Gate:
    def __init__(self, tensors: Tensors, block: Block, model: Model, device: torch.device) -> None:
        self._tensors, self._block, self._model, self._device = tensors, block, model, device
        self._experts = model.described.num_experts

    def matrix(self) -> Tensor:
        """Gemma's factors on the gate's input are folded in. Its RMS norm stays the caller's."""
        width = self._model.gate_width
        gate = self._floats(_GATE, self._experts, width)
        if self._model.family.scaled_gate:
            gate *= self._floats(_INPUT_FACTORS, width) / width**0.5
        return gate

    def expert_factors(self) -> Tensor | None:
        """What Gemma's router multiplies each expert's weight by."""
        has_them = self._model.family.scaled_gate
        return self._floats(_EXPERT_FACTORS, self._experts) if has_them else None

    def router(self, is_hashed: bool) -> Router:
        model, routing = self._model, self._model.routing
        used: tuple[str, ...] = ()
        if routing.bias == "linear":
            used = _LINEAR
        elif routing.bias:  # DeepSeek-V4 calls its steering bias the gate's.
            used = *_STEERING, *_LINEAR * model.family.hash_layers
        unused = [name for name in (*_STEERING, *_LINEAR) if name not in used]
        unused += _TABLE * (not is_hashed) + _EXPERT_FACTORS * (not model.family.scaled_gate)
        if extra := self._block.name(tuple(unused)):
            raise InputError(
                f"{self._tensors.origin} has {extra}, which the routing of its model_type, "
                f"{model.described.model_type}, does not use. Check that the config belongs to "
                "these weights."
            )
        if is_hashed:
            return HashRouter(self._table(), routing.scale)
        return model.described.router(self._floats(used, self._experts) if used else None)

    def _table(self) -> Tensor:
        name, top_k = self._name(_TABLE), self._model.routing.top_k
        table = self._tensors.read(name)
        fits = self._tensors.dtype(name) in ("I32", "I64") and table.shape[1:] == (top_k,)
        if not fits or ((table < 0) | (table >= self._experts)).any():
            raise self._wrong(name, f"{top_k} expert ids below {self._experts} for each token")
        return table.to(self._device, torch.int32, copy=True)

    def _floats(self, choices: tuple[str, ...], *shape: int) -> Tensor:
        name, tensors = self._name(choices), self._tensors
        accepted = [shape, (1, *shape)] if len(shape) == 1 else [shape]  # ERNIE's bias is a row.
        if tensors.shape(name) not in accepted or tensors.dtype(name) not in matrix.FLOATS:
            raise self._wrong(name, f"unquantised floats of shape {list(shape)}")
        return tensors.read(name).to(self._device, torch.float32, copy=True).view(shape)

    def _name(self, choices: tuple[str, ...]) -> str:
        if name := self._block.name(choices):
            return name
        raise self._tensors.missing(self._block.prefix + choices[0])

    def _wrong(self, name: str, expected: str) -> InputError:
        tensors = self._tensors
        return InputError(
            f"{tensors.origin}: {name} is {tensors.dtype(name)} {list(tensors.shape(name))}; "
            f"going by the config, expected {expected}."
        )
