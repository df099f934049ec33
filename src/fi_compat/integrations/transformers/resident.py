"""Runs a transformers experts module on an `Experts`, which holds the only copy of its weights."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fi_compat import checks
from fi_compat.integrations.transformers import expert_parallel, modules
from fi_compat.integrations.transformers.originals import Origin, Originals
from fi_compat.integrations.transformers.sources import Quantised, Stored
from fi_compat.module import Experts, write_through
from fi_compat.numerics import fp8
from fi_compat.routers import Router
from fi_compat.spec import Format
from fi_compat.weights import format_of, tensors_of

NAME = "fi_compat"


class Resident:
    """The module keeps its parameters, by name, shape and type, as windows onto those weights.

    Choosing another implementation, or assigning a parameter, makes them plain tensors again.
    """

    def __init__(
        self,
        module: nn.Module,
        top_k: int,
        format: Format | None,
        backend: str,
        origin: Origin | None,
    ) -> None:
        self._parallel = expert_parallel.of(module)
        self._sources: dict[str, Stored] = {}
        with torch.inference_mode(False):
            weights = modules.weights_of(module, format)
            # A rank may hold fewer experts than a token chooses.
            weights = dataclasses.replace(weights, num_experts=max(top_k, len(weights.down)))
            self.experts = Experts(weights, Router(top_k), backend)
            _ = self.experts.plan  # On a CPU, a refusal would otherwise wait for the first call.
            present = dict(module.named_parameters()).keys()
            for theirs, ours in modules.NAMES.items():
                if theirs not in present or ours not in tensors_of(weights):
                    continue
                tensor = expert_parallel.local(module, theirs)
                if theirs in modules.MATRICES and tensor.dtype != fp8.DTYPE:
                    originals = Originals(tensor, ours == "gate_up", origin, self._parallel)
                    arguments = tensor.dtype, format_of(weights), originals
                    self._sources[theirs] = Quantised(self.experts, ours, *arguments)
                else:
                    self._sources[theirs] = Stored(self.experts, ours, tensor.dtype)
            del weights, tensor
            self._show(module)
        vars(module).update({NAME: self, "_apply": _Applier(module)})
        self._hooks = (
            module.register_forward_pre_hook(_before_a_call),
            module.register_state_dict_post_hook(_after_saving),  # type: ignore[no-untyped-call]
        )

    @staticmethod
    def of(module: nn.Module) -> "Resident | None":
        found = getattr(module, NAME, None)
        return found if isinstance(found, Resident) else None

    def __call__(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        for originals in self._originals():
            if originals.are_discarded:  # What was written reads back exactly only until now.
                originals.discard()
        half = x if x.dtype in checks.HALVES else x.bfloat16()
        result: Tensor = self.experts(half, topk_ids=ids, topk_weights=weights)
        return result.to(x.dtype)

    def discard_floats(self) -> None:
        for originals in self._originals():
            originals.discard()

    def shows(self, name: str) -> bool:
        return name in self._sources

    def is_intact(self, module: nn.Module) -> bool:
        return len(self._intact(module)) == len(self._shown)

    def leave(self, module: nn.Module, replaced: str = "") -> None:
        """`replaced` names a parameter that is about to get another value."""
        with torch.inference_mode(False):
            names = [name for name in self._intact(module) if name != replaced]
            plain = self._values(module, names)  # It may refuse, so it comes first.
            del vars(module)[NAME], vars(module)["_apply"]
            for hook in self._hooks:
                hook.remove()
            for name, values in plain.items():
                self._put(module, name, values.to(self._outline()[0]))
        for source in self._sources.values():
            source.is_closed = True

    def apply(self, module: nn.Module, fn: Callable[[Tensor], Tensor]) -> None:
        """Follow `.to()`. Only float matrices follow a cast."""
        before = self._outline()
        self.experts._apply(fn)  # noqa: SLF001
        for source in self._sources.values():
            if isinstance(source, Quantised):
                source.dtype = fn(torch.empty(0, dtype=source.dtype, device=before[0])).dtype
        if self._outline() != before:
            with torch.inference_mode(False):
                self._show(module)

    def save(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        """Copies go to the host, since the device may have no room for those of every layer."""
        device = self._outline()[0]
        # With `keep_vars`, the caller wants the parameters themselves.
        names = [n for n in self._intact(module) if state.get(prefix + n) is not self._shown[n]]
        if device.type == "meta" or not names:
            return
        is_fp8 = not self._originals()
        held = self.experts.state_dict() if is_fp8 else {}
        ready = {
            name: write_through.memory_of(held[modules.NAMES[name]])
            for name in names
            if is_fp8 and held[modules.NAMES[name]].dtype == self._sources[name].dtype
        }
        ready |= self._values(module, [name for name in names if name not in ready])
        for name, values in ready.items():
            mine = values.to(device) if self._parallel else values
            state[prefix + name] = self._whole(write_through.filled(self._sources[name], mine))

    def _intact(self, module: nn.Module) -> list[str]:
        return [name for name, each in self._shown.items() if module.get_parameter(name) is each]

    def _outline(self) -> tuple[torch.device, list[torch.dtype]]:
        device = self.experts.get_parameter("down").device
        return device, [source.dtype for source in self._sources.values()]

    def _originals(self) -> list[Originals]:
        return [each.originals for each in self._sources.values() if isinstance(each, Quantised)]

    def _values(self, module: nn.Module, names: list[str]) -> dict[str, Tensor]:
        shapes = {name: expert_parallel.local(module, name).shape for name in names}
        return {name: self._sources[name].read(slice(None)).view(shapes[name]) for name in names}

    def _show(self, module: nn.Module) -> None:
        device = self._outline()[0]
        for name, source in self._sources.items():
            shape = expert_parallel.local(module, name).shape
            like = torch.empty(shape, dtype=source.dtype, device="meta")
            self._put(
                module,
                name,
                like if device.type == "meta" else write_through.onto(source, like, device),
            )
        self._shown = {name: module.get_parameter(name) for name in self._sources}

    def _put(self, module: nn.Module, name: str, mine: Tensor) -> None:
        """Keep the parameter's identity if PyTorch can, since a trainer may already hold it."""
        old = module.get_parameter(name)
        new = nn.Parameter(self._whole(mine), old.requires_grad)
        with contextlib.suppress(RuntimeError):  # It cannot while a view or a weak reference lives.
            torch.utils.swap_tensors(old, new)  # type: ignore[no-untyped-call]
            return
        module._parameters[name] = new  # noqa: SLF001

    def _whole(self, mine: Tensor) -> Tensor:
        return self._parallel.whole(mine) if self._parallel else mine


class _Applier:
    """Takes the place of a module's `_apply`, which would convert each window's values."""

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)  # A cycle would keep the weights until a collection.

    def __call__(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        module = self._module()
        assert module is not None
        resident = Resident.of(module)
        assert resident is not None
        if resident.is_intact(module):
            resident.apply(module, fn)
            return module
        resident.leave(module)
        return module._apply(fn, recurse)  # type: ignore[no-any-return, no-untyped-call]  # noqa: SLF001

    def __reduce__(self) -> tuple[object, ...]:
        return _Applier, (self._module(),)


def before_assigning(module: nn.Module, name: str, parameter: object) -> None:
    if (resident := Resident.of(module)) and resident.shows(name):
        resident.leave(module, replaced=name)


def _before_a_call(module: nn.Module, inputs: object) -> None:
    if resident := Resident.of(module):
        is_intact = torch.compiler.is_compiling() or resident.is_intact(module)
        if not (is_intact and modules.asks_for(module, NAME)):
            resident.leave(module)


def _after_saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: object) -> None:
    if resident := Resident.of(module):
        resident.save(module, state, prefix)
