"""The part of a vLLM quantisation method that we replace: all that follows loading."""

import importlib

import torch
from torch import Tensor

from fi_compat.backends.tensors import ExpertTensors
from fi_compat.errors import UnsupportedError
from fi_compat.fused_moe.layers import chosen_backend
from fi_compat.integrations.engines.vllm_backend import parameters
from fi_compat.integrations.engines.vllm_backend.protocols import Experts
from fi_compat.layer import preparation, updating
from fi_compat.layer.binding import Binding
from fi_compat.layer.call import Layer, fp8_moe
from fi_compat.layer.intake import hints_of
from fi_compat.routers import Router
from fi_compat.weights import Weights

# vLLM's mark on a layer whose parameters are no longer a checkpoint's. A reload removes it.
_PROCESSED = "_already_called_process_weights_after_loading"


class Method:
    """vLLM routes, so every routing of its own works, and a router's weights stay its concern."""

    is_monolithic = accepts_quantized_input = supports_pre_processed_weights = False
    _bound: Binding | None = None

    def get_fused_moe_quant_config(self, layer: Experts) -> None:
        """Only vLLM's own kernels read one."""

    def process_weights_after_loading(self, layer: Experts) -> None:
        if vars(layer).get(_PROCESSED):
            return
        if self._bound is None:
            self._prepare(layer)
        else:
            self._update(layer)
        assert self._bound is not None
        _share_memory(layer, self._bound.tensors)
        vars(layer)[_PROCESSED] = True

    def apply(
        self, layer: Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: object
    ) -> Tensor:
        """vLLM runs the shared experts itself, unless a kernel of its own says that it does."""
        return fp8_moe(x, self._layer, topk_ids=topk_ids, topk_weights=topk_weights)

    def _prepare(self, layer: Experts) -> None:
        config = importlib.import_module("vllm.config").get_current_vllm_config()
        if config.load_config.load_format == "dummy":
            parameters.make_scales_valid(layer)
        is_invariant = bool(importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT)
        self._router = Router(layer.top_k)
        self._router.weight_on_input = layer.apply_router_weight_on_input
        self._bound = preparation.bind_weights(
            self._weights(layer),
            self._router,
            chosen_backend(),
            hints=hints_of(None, layer.moe_config.max_num_tokens, is_invariant),
            expert_map=layer.expert_map,
        )
        self._layer = Layer(self._bound, self._router)
        # vLLM calls this on a module after any load, even one that skips the method's step.
        vars(layer)["process_weights_after_loading"] = lambda: self._follow_raw_copy(layer)

    def _update(self, layer: Experts) -> None:
        """Graphs hold our addresses, so the values change in place."""
        assert self._bound is not None
        updating.update(self._bound, self._router, self._weights(layer), None, layer.expert_map)

    def _follow_raw_copy(self, layer: Experts) -> None:
        """`reload_weights(is_checkpoint_format=False)` writes into the parameters as they are."""
        if not importlib.import_module("vllm.model_executor.utils").is_weights_pre_processed():
            return
        assert self._bound is not None
        if self._bound.executor.backend.repacks or parameters.is_interleaved(layer):
            raise UnsupportedError(
                f"{layer.layer_name} was given weights in a kernel's format, but fi_compat keeps "
                "them in a layout of its own. Reload all weights with is_checkpoint_format=True."
            )
        self._update(layer)

    def _weights(self, layer: Experts) -> Weights:
        return parameters.weights_of(layer, is_weight_only=getattr(self, "use_a16", False))


def _share_memory(layer: Experts, ours: ExpertTensors) -> None:
    """Have vLLM's large parameters lie in our tensors' memory, which leaves one copy of each.

    They keep the checkpoint's shapes, so that any kind of reload can write into them.
    """
    found = parameters.found_in(layer)
    for name, matrix in (("gate_up", ours.first), ("down", ours.second)):
        for part, held in ((name, matrix.values), (f"{name}_scale", matrix.scale)):
            parameter = found[part][1]
            if held is not None and parameter.ndim == 3 and held.nbytes >= parameter.nbytes:
                memory = held.view(torch.uint8).view(-1)[: parameter.nbytes]
                parameter.data = memory.view(parameter.dtype).view(parameter.shape)
