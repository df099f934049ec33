"""Takes the place of an experts module's two matrices, for as long as fi_compat runs it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fi_compat import checks
from fi_compat.integrations.recoverable import RecoverableLayer
from fi_compat.integrations.transformers import expert_parallel, modules
from fi_compat.integrations.transformers.modules import MATRICES
from fi_compat.integrations.transformers.originals import Origin, Originals
from fi_compat.layer import fp8_moe
from fi_compat.numerics import fp8
from fi_compat.plan import Plan
from fi_compat.routers import Router
from fi_compat.spec import Format
from fi_compat.weights import Weights

NAME = "fi_compat"


class Resident(nn.Module):
    """A child of the experts module, and the only holder of its weights.

    It follows `.to()` and writes the matrices into `state_dict()`. Loading a state dict, or
    choosing another implementation, gives the module its parameters back.
    """

    def __init__(
        self, experts: nn.Module, format: Format | None, backend: str, origin: Origin | None
    ) -> None:
        super().__init__()
        gate_up, down = (expert_parallel.local(experts, name) for name in MATRICES)
        self._parallel = expert_parallel.of(experts)
        with torch.inference_mode(False):
            self._held: Weights | RecoverableLayer = modules.weights_of(experts, format)
        floats = down.dtype != fp8.DTYPE
        self._originals = Originals(gate_up, down, origin, self._parallel) if floats else None
        self._backend, self._top_k = backend, 0
        self._trainable = experts.get_parameter("down_proj").requires_grad
        self._device, self._dtype = down.device, down.dtype

        for name in MATRICES:
            # A meta tensor keeps the shape readable. Unregistered, it is never moved or saved.
            whole = experts.get_parameter(name)
            shape_only = torch.empty(whole.shape, dtype=whole.dtype, device="meta")
            delattr(experts, name)
            vars(experts)[name] = nn.Parameter(shape_only, requires_grad=False)
        experts.add_module(NAME, self)
        self._hooks = (
            experts.register_forward_pre_hook(_leave_if_unwanted),
            experts.register_load_state_dict_pre_hook(_leave_for_new_weights),  # type: ignore[no-untyped-call]
        )

    @staticmethod
    def of(experts: nn.Module) -> "Resident | None":
        child = getattr(experts, NAME, None)
        return child if isinstance(child, Resident) else None

    @property
    def plan(self) -> Plan | None:
        return self._held.layer.plan if isinstance(self._held, RecoverableLayer) else None

    def prepare(self, top_k: int) -> RecoverableLayer:
        if isinstance(self._held, Weights) or top_k != self._top_k:
            with torch.inference_mode(False):
                self._held = RecoverableLayer(self._weights(), Router(top_k), self._backend)
            self._top_k = top_k
        return self._held

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        layer = self.prepare(ids.shape[-1]).layer
        half = x if x.dtype in checks.HALVES else x.bfloat16()
        return fp8_moe(half, layer, topk_ids=ids, topk_weights=weights).to(x.dtype)

    def leave(self, experts: nn.Module) -> None:
        with torch.inference_mode(False):
            for name, matrix in zip(MATRICES, self._matrices(), strict=True):
                del vars(experts)[name]
                parameter = nn.Parameter(self._whole(matrix.to(self._device)), self._trainable)
                experts.register_parameter(name, parameter)
        delattr(experts, NAME)
        for hook in self._hooks:
            hook.remove()

    def extra_repr(self) -> str:
        return f"backend={self.plan.backend}" if self.plan else ""

    def _weights(self) -> Weights:
        return self._held if isinstance(self._held, Weights) else self._held.weights()

    def _whole(self, mine: Tensor) -> Tensor:
        return self._parallel.whole(mine) if self._parallel else mine

    def _matrices(self) -> tuple[Tensor, Tensor]:
        weights = self._weights()
        if self._originals is None:
            return weights.gate_up, weights.down
        gate_up, down = self._originals.restore(weights)
        return gate_up.to(self._dtype), down.to(self._dtype)

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        repacked = isinstance(self._held, RecoverableLayer) and self._held.is_repacked
        shared = self._originals is None and not repacked
        for name, matrix in zip(MATRICES, self._matrices(), strict=True):
            # Copies go to the host: the device may have no room for those of every layer.
            saved = self._whole(matrix if shared or self._parallel else matrix.cpu())
            destination[prefix.removesuffix(f"{NAME}.") + name] = saved

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Resident":
        floats = self._dtype if self._originals else torch.float32
        target = fn(torch.empty(0, dtype=floats, device=self._device))
        if target.device != self._device:
            weights = self._weights()
            tensors = {name: each for name, each in vars(weights).items() if torch.is_tensor(each)}
            moved: dict[str, Any] = {name: each.to(target.device) for name, each in tensors.items()}
            self._held, self._device = dataclasses.replace(weights, **moved), target.device
        if self._originals:
            self._dtype = target.dtype
        return self

    def __getstate__(self) -> dict[str, object]:
        """A copy prepares its own layer."""
        return vars(self) | {"_held": self._weights()}


def _leave_if_unwanted(experts: nn.Module, inputs: object) -> None:
    if not modules.asks_for(experts, NAME) and (resident := Resident.of(experts)):
        resident.leave(experts)


def _leave_for_new_weights(
    experts: nn.Module, state: Mapping[str, object], prefix: str, *rest: object
) -> None:
    if any(key.startswith(prefix) for key in state) and (resident := Resident.of(experts)):
        resident.leave(experts)
