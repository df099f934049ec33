"""A layer that can give back what it was made from, without keeping a second copy of the weights.

Its tensors go by name: those of the weights' arguments, `router_bias` and `expert_map`.
"""

import collections
import copy
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_compat import routers
from fi_compat.backends import registry
from fi_compat.errors import UnsupportedError
from fi_compat.layer import updating, validation
from fi_compat.layer.binding import Binding
from fi_compat.layer.call import Layer
from fi_compat.layer.preparation import bind_weights
from fi_compat.layer.validation import ExpertMap
from fi_compat.routers import Router
from fi_compat.spec.layer import Hints
from fi_compat.tensors import ExpertTensors, is_capturing, present
from fi_compat.weights import Weights, calibration, format_of, tensors_of

ROUTING = "router_bias", "expert_map"
_ALL = slice(None)


class Options(NamedTuple):
    backend: str
    routing: str
    self_check: bool | None
    hints: Hints


class Holder:
    def __init__(
        self, weights: Weights, router: Router, expert_map: ExpertMap | None, options: Options
    ) -> None:
        validation.check_options(options.backend, options.routing, options.self_check)
        self._spec = validation.spec_of(weights, router, mapped=expert_map is not None)
        self._kind, self._offset, self._options = type(weights), weights.expert_offset, options
        self._activation = weights.activation
        tensors = self._named(weights, router, expert_map)
        self._router = copy.copy(router) if "router_bias" in tensors else router
        self._forget_bias()
        tiled = not format_of(weights).weight_scale.is_whole
        self._large = ("gate_up", "down", *(("gate_up_scale", "down_scale") if tiled else ()))
        """These are read back from the layer. The other tensors are small, and kept as given."""
        self.versions = collections.Counter[str]()
        self.outlines: dict[str, Tensor] = {}
        self._is_check_due = False
        self._settle(tensors)

    @property
    def device(self) -> torch.device:
        return torch.device("meta") if self._bound is None else self._bound.executor.device

    @property
    def is_waiting(self) -> bool:
        """Some of its tensors are still on the meta device."""
        return self._bound is None

    def layer(self) -> Layer:
        if self._layer is None:
            raise UnsupportedError(self._refusal)
        if self._is_check_due and not (torch.compiler.is_compiling() or is_capturing(self.device)):
            assert self._bound is not None
            updating.check(self._bound, self._bound.tensors, self._stored(_ALL))
            self._is_check_due = False
        return self._layer

    def read(self, name: str, experts: slice = _ALL) -> Tensor:
        """Return it bit for bit as it was given. It may be the layer's own memory."""
        if name in self._kept:
            return _rows(self._kept[name])[experts]
        return self._large_of(self._stored(experts))[name]

    def saved(self, name: str) -> Tensor:
        """Copies go to the host, since the device may have no room for those of every layer."""
        if name in self._kept:
            return self._kept[name].clone()
        return self.read(name).to("cpu", copy=True) if self._repacks() else self.read(name)

    def write(self, name: str, experts: slice, values: Tensor) -> None:
        if (
            name not in self._large
            or self._bound is None
            # Such scales are mended from the other experts'.
            or calibration.has_absurd(self._kept, self._spec.format)
        ):
            whole = self.read(name).clone()
            whole[experts] = values
            self.replace({name: whole.view(self.outlines[name].shape)})
            return
        tensors = self._large_of(self._stored(experts)) | {name: values.to(self.device)}
        for other in self._kept.keys() - set(ROUTING):
            scale = self._kept[other]
            # All experts share the widest of the first GEMM's input scales.
            is_shared = other == "input_scale" or scale.numel() == 1
            tensors[other] = scale.max() if is_shared else scale[experts]
        stored = validation.experts_of(self._weights(tensors))
        updating.update_experts(self._bound, experts, stored)
        self._remember_altered(stored, range(self._spec.local_experts)[experts])
        self.versions[name] += 1
        self._is_check_due = self._is_check_due or updating.is_check_due(self._bound, stored)

    def replace(self, tensors: Mapping[str, Tensor]) -> None:
        """Take new values for some of the tensors, or change nothing."""
        if self._bound is None:
            self._settle(self._kept | dict(tensors))
        else:
            given = {name: each.to(self.device) for name, each in tensors.items()}
            weights = None
            if given.keys() - set(ROUTING):
                rest = self._kept if given.keys() >= set(self._large) else self.everything()
                weights = self._weights(rest | given)
            router = self._with_bias(given) if "router_bias" in given else None
            self.update(weights, router, given.get("expert_map"))

    def update(
        self, weights: Weights | None, router: Router | None, expert_map: ExpertMap | None
    ) -> None:
        if self._bound is None:
            raise UnsupportedError(self._refusal)
        new = updating.checked(self._bound, self._router, weights, router, expert_map)
        if weights is not None:  # They may lie in the memory that is about to be written.
            self._activation, self._is_check_due = weights.activation, False
            self._remember_altered_of(weights)
        self._record(self._named(weights, router, expert_map))
        updating.overwrite(self._bound.tensors, new)

    def check(self, weights: Weights) -> None:
        """Raise if their sizes or their scales would have an update refused."""
        assert self._bound is not None
        updating.stored_for(self._bound, weights)

    def memory_of(self, name: str) -> Tensor | None:
        """Where the backend keeps one of the large tensors, in its layout. None for the others."""
        assert self._bound is not None
        first, second = self._bound.tensors[:2]
        found = first.values, second.values, first.scale, second.scale
        return dict(zip(self._large, found, strict=False)).get(name)

    def by_expert(self) -> list[Tensor]:
        """The backend's tensors that have a row for each local expert, each once."""
        assert self._bound is not None
        first, second = self._bound.tensors[:2]
        found = *first._replace(input_scale=None), *second
        return [*{each.data_ptr(): each for each in found if each is not None}.values()]

    def move(self, device: torch.device, placeholders: bool = False) -> None:
        """Plan again on another device, with the same values or else with zeros."""
        if device.type == "meta":
            self._settle(dict(self.outlines))
        elif placeholders:
            fills = {name: int(name.endswith("_scale")) for name in self.outlines}
            self._settle(
                {
                    name: torch.full_like(like, fills[name], device=device)
                    if self._kept.get(name, like).is_meta
                    else self._kept[name].to(device)
                    for name, like in self.outlines.items()
                }
            )
        else:
            self._settle({name: each.to(device) for name, each in self.everything().items()})

    def everything(self) -> dict[str, Tensor]:
        return (
            self._kept if self._bound is None else self._kept | self._large_of(self._stored(_ALL))
        )

    def __getstate__(self) -> dict[str, Any]:
        """A copy makes its own plan."""
        left_out = "_bound", "_layer", "originals", "_kept"
        state = {name: each for name, each in vars(self).items() if name not in left_out}
        return state | {"tensors": self.everything()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        tensors = state.pop("tensors")
        vars(self).update(state)
        self._settle(tensors)

    def _settle(self, tensors: dict[str, Tensor]) -> None:
        """Prepare a new layer once all tensors have values. Until then, keep those that have."""
        bound, layer = None, None
        if lacking := [name for name, each in tensors.items() if each.is_meta]:
            refusal = (
                "These experts are on the meta device, with no values yet for "
                f"{', '.join(lacking)}. Give them with load_state_dict()."
            )
        else:
            device = tensors["gate_up"].device
            tensors = {name: each.to(device) for name, each in tensors.items()}
            bound, refusal = self._bind(tensors)
            layer = None if refusal else Layer(bound, self._router)
        self._bound: Binding | None = bound
        self._layer, self._refusal, self._is_check_due = layer, refusal, False
        self._kept: dict[str, Tensor] = {}
        self.originals: dict[int, list[Tensor | None]] = {}
        """By their places, the experts that a workaround has altered, as they were given."""
        self._record(tensors)
        if bound is not None:
            self._remember_altered_of(self._weights(tensors))

    def _bind(self, tensors: dict[str, Tensor]) -> tuple[Binding, str]:
        """A module on the CPU may be on its way to a GPU, so a refusal there waits for a call."""
        weights, router = self._weights(tensors), self._with_bias(tensors)
        expert_map = tensors.get("expert_map")
        with torch.inference_mode(False):
            try:
                return bind_weights(weights, router, *self._options, expert_map), ""
            except UnsupportedError as refusal:
                if not weights.gate_up.is_cpu:
                    raise
                plain = registry.REFERENCE.name
                return bind_weights(weights, router, plain, expert_map=expert_map), str(refusal)

    def _record(self, tensors: Mapping[str, Tensor]) -> None:
        for name, each in tensors.items():
            self.outlines[name] = torch.empty(each.shape, dtype=each.dtype, device="meta")
            self.versions[name] += 1
            if self._bound is None or name not in self._large:
                device = each.device if self._bound is None else self.device
                with torch.inference_mode(False):
                    self._kept[name] = each.detach().to(device, copy=True).contiguous()

    def _named(
        self, weights: Weights | None, router: Router | None, expert_map: ExpertMap | None
    ) -> dict[str, Tensor]:
        tensors = {} if weights is None else tensors_of(weights)
        if router is not None and (bias := routers.describe(router)[1]) is not None:
            tensors["router_bias"] = bias
        if expert_map is not None:
            tensors["expert_map"] = validation.map_tensor(expert_map, self._spec)
        return tensors

    def _weights(self, tensors: Mapping[str, Tensor]) -> Weights:
        arguments = {name: each for name, each in tensors.items() if name not in ROUTING}
        return self._kind(
            **arguments,
            num_experts=self._spec.num_experts,
            expert_offset=self._offset,
            activation=self._activation,
        )

    def _with_bias(self, tensors: Mapping[str, Tensor]) -> Router:
        if "router_bias" not in tensors:
            return self._router
        router = copy.copy(self._router)
        vars(router)["bias"] = tensors["router_bias"]
        return router

    def _forget_bias(self) -> None:
        if (bias := routers.describe(self._router)[1]) is not None:
            vars(self._router)["bias"] = torch.empty_like(bias, device="meta")

    def _repacks(self) -> bool:
        return self._bound is not None and self._bound.executor.backend.repacks

    def _stored(self, experts: slice) -> ExpertTensors:
        """Undo the backend's layout, and put back the experts that a workaround altered."""
        assert self._bound is not None
        executor, loaded = self._bound.executor, self._bound.tensors.of_experts(experts)
        stored = executor.backend.unload(executor.choice.assessment, executor.spec, loaded)
        numbers = range(self._spec.local_experts)[experts]
        if not self.originals.keys() & numbers:
            return stored
        stored = ExpertTensors.from_flat([None if t is None else t.clone() for t in stored.flat()])
        for expert in self.originals.keys() & numbers:
            place = numbers.index(expert)
            targets = stored.of_experts(slice(place, place + 1)).flat()
            for target, original in zip(targets[:-2], self.originals[expert], strict=True):
                if target is not None:
                    target.copy_(present(original))
        return stored

    def _large_of(self, stored: ExpertTensors) -> dict[str, Tensor]:
        first, second = stored[:2]
        found = first.values, second.values, first.scale, second.scale
        return {
            name: _as(self.outlines[name], present(each))
            for name, each in zip(self._large, found, strict=False)
        }

    def _remember_altered_of(self, weights: Weights) -> None:
        if self._repacks():
            stored = validation.experts_of(weights)
            self._remember_altered(stored, range(self._spec.local_experts))

    def _remember_altered(self, stored: ExpertTensors, numbers: range) -> None:
        """Those are few, and wait on the host."""
        assert self._bound is not None
        executor = self._bound.executor
        self.originals = {key: each for key, each in self.originals.items() if key not in numbers}
        for place in executor.backend.altered_by_load(
            executor.choice.assessment, executor.spec, stored
        ):
            one = stored.of_experts(slice(place, place + 1)).flat()[:-2]
            self.originals[numbers[place]] = [
                t if t is None else t.to("cpu", copy=True) for t in one
            ]


def _rows(tensor: Tensor) -> Tensor:
    return tensor if tensor.ndim else tensor[None]


def _as(outline: Tensor, held: Tensor) -> Tensor:
    """Undo the change of type and shape that `as_stored` made."""
    same_bits = held.itemsize == outline.itemsize
    typed = held.view(outline.dtype) if same_bits else held.to(outline.dtype)
    return typed.reshape(-1, *outline.shape[1:]).contiguous()


@dataclasses.dataclass(frozen=True)
class Entry:
    """One of a holder's tensors, as the source of a window."""

    holder: Holder
    name: str

    @property
    def version(self) -> int:
        return self.holder.versions[self.name]

    def read(self, rows: slice) -> Tensor:
        return self.holder.read(self.name, rows)

    def write(self, rows: slice, values: Tensor) -> None:
        self.holder.write(self.name, rows, values)
