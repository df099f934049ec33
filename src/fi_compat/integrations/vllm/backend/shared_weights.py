"""The one copy of a layer's weights, which vLLM's parameters and our kernels have in turn.

While it is *lent*, the memory has the checkpoint's layout, and vLLM may do with it as it likes. Any
use of a parameter lends it. Before the layer next runs it is *taken back*: an update from that
memory, into that memory. So a refit costs one repacking, however many writes it makes.
"""

import threading

import torch
from torch import Tensor, nn

from fi_compat.errors import InputError, UnsupportedError
from fi_compat.integrations.vllm.backend import parameters, watching
from fi_compat.integrations.vllm.backend.parameters import Found
from fi_compat.integrations.vllm.backend.placement import Placement
from fi_compat.integrations.vllm.backend.protocols import Experts
from fi_compat.module.holder import Holder, Options
from fi_compat.routers import Router
from fi_compat.tensors import is_capturing
from fi_compat.weights import Weights


class SharedWeights:
    def __init__(self, layer: Experts, options: Options, is_weight_only: bool) -> None:
        self._layer, self._is_weight_only = layer, is_weight_only
        self._parameters = parameters.found_in(layer)
        router = Router(layer.top_k)
        router.weight_on_input = layer.apply_router_weight_on_input
        self.holder = Holder(self._weights(self._parameters), router, layer.expert_map, options)
        self.prepared = self.holder.layer()
        self.placement = Placement(layer, self.holder.device)
        self._is_lent = self._is_replaced = False
        self._lock = threading.Lock()  # vLLM reads weights from several threads for a checksum.

        self._memory: dict[str, Found] = {}
        """Plain tensors, where each parameter lies for good."""
        self._shared: list[str] = []
        for name, (theirs, parameter) in self._parameters.items():
            held = self.holder.memory_of(name)
            if held is not None and held.nbytes >= parameter.nbytes:  # Ours may be padded.
                start = held.view(torch.uint8).view(-1)[: parameter.nbytes]
                parameter.data = start.view(parameter.dtype).view(parameter.shape)
                self._shared.append(name)
            self._memory[name] = Found(theirs, parameter.data)
            watching.watch(parameter, self)
        self.matrices = self._memory["gate_up"].tensor, self._memory["down"].tensor
        """For their shapes."""

    def lend(self) -> None:
        if self._is_lent:
            return
        if is_capturing(self.holder.device):
            raise UnsupportedError(
                f"This model's own code uses the weights of {self._layer.layer_name} in a CUDA "
                "graph, but fi_compat runs them, and keeps them in its own layout. Start vLLM "
                "without --moe-backend fi_compat."
            )
        self.placement.require_rest()
        self._unpack()

    def before_a_copy(self) -> None:
        self.placement.require_initial("written by their places")

    def note_a_new_parameter(self) -> None:
        self._is_replaced = True

    def take_back(self) -> None:
        """If the values are refused, the memory stays lent, and the layer does not run."""
        if self._is_lent or self._is_replaced:
            if self._newcomers():
                self.before_a_copy()
            self.adopt()
        if self._is_lent:
            self._synchronize()
            self.holder.update(self._weights(self._memory), None, None)
            self._is_lent = False

    def adopt(self) -> None:
        """Take the values of parameters that were replaced, and put the old ones back."""
        if newcomers := self._newcomers():
            self.placement.require_rest()
            for name, new in newcomers.items():
                self._check_fit(new, self._memory[name].tensor)
            if not newcomers.keys() >= set(self._shared):
                self._unpack()
            self.holder.check(self._weights(self._memory | newcomers))
            self._is_lent = True
            for name, new in newcomers.items():
                theirs, parameter = self._parameters[name]
                self._write(name, new.tensor)
                parameter.data = self._memory[name].tensor
                assert isinstance(parameter, nn.Parameter)
                self._layer.register_parameter(theirs, parameter)
        self._is_replaced = False

    def by_expert(self) -> list[Tensor]:
        """All that must go with an expert that moves, a row for each, in the kernels' layout."""
        own = [each.tensor for name, each in self._memory.items() if name not in self._shared]
        return [*self.holder.by_expert(), *own, self.placement.origins]

    def follow_a_move(self) -> None:
        """The experts of one rank share an input scale, from which each derives its own factors."""
        if "gate_up_input_scale" in self._memory:
            self._unpack()
            self.take_back()

    def _unpack(self) -> None:
        with self._lock:
            if self._is_lent:
                return
            self._synchronize()
            stored = self.holder.everything()
            shown = parameters.in_vllms_order(self._layer, {n: stored[n] for n in self._shared})
            for name, values in shown.items():
                self._write(name, values)
            self._synchronize()
            self._is_lent = True

    def _write(self, name: str, values: Tensor) -> None:
        memory = self._memory[name].tensor
        with torch.inference_mode():
            # Not with `copy_`, which vLLM replaces while it applies sparse patches.
            memory[...] = values.reshape(memory.shape)

    def _newcomers(self) -> dict[str, Found]:
        """During a layerwise reload some have no values yet, and the old ones still hold."""
        with torch._C.DisableTorchFunctionSubclass():  # noqa: SLF001
            return {
                name: Found(theirs, now.data)
                for name, (theirs, memory) in self._memory.items()
                if (now := getattr(self._layer, theirs, None)) is not None
                and not now.is_meta
                and (now is not self._parameters[name].tensor or not now.is_set_to(memory))
            }

    def _check_fit(self, new: Found, old: Tensor) -> None:
        if (new.tensor.shape, new.tensor.dtype) != (old.shape, old.dtype):
            raise InputError(
                f"{self._layer.layer_name}.{new.name} was replaced by {new.tensor.dtype} "
                f"{list(new.tensor.shape)}; expected the checkpoint's {old.dtype} "
                f"{list(old.shape)}, and not another kernel's format."
            )

    def _weights(self, found: dict[str, Found]) -> Weights:
        return parameters.weights_of(self._layer, found, self._is_weight_only)

    def _synchronize(self) -> None:
        """vLLM reads and writes weights on streams of its own."""
        if self.holder.device.type == "cuda":
            torch.cuda.synchronize(self.holder.device)
