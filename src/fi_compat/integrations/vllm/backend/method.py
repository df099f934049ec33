"""The part of a vLLM quantisation method that we replace: all that follows loading."""

import functools
import importlib

from torch import Tensor

from fi_compat.fused_moe.layers import chosen_backend
from fi_compat.integrations.vllm.backend import graphs, kernel, parameters, quantizing
from fi_compat.integrations.vllm.backend.protocols import Experts, Kernel
from fi_compat.integrations.vllm.backend.shared_weights import SharedWeights
from fi_compat.module.holder import Options
from fi_compat.spec.layer import Hints

# vLLM's mark on a layer whose weights have been quantised. A reload removes it.
_PROCESSED = "_already_called_process_weights_after_loading"
# Those of vLLM's routings that weigh by a softmax, a sigmoid or a square root.
_POSITIVE_ROUTINGS = (
    *("Default", "Renormalize", "RenormalizeNaive", "Sigmoid", "SigmoidRenorm"),
    *("DeepSeekV3", "DeepseekV4", "MiniMax2", "Llama4"),
)


class Method:
    """vLLM routes, so every routing of its own works, and a router's weights stay its concern."""

    is_monolithic = accepts_quantized_input = supports_pre_processed_weights = False
    supports_eplb = True
    moe_kernel: Kernel
    weights: SharedWeights | None = None
    """None until the first load has ended."""

    def get_fused_moe_quant_config(self, layer: Experts) -> object:
        return kernel.quant_config()

    def process_weights_after_loading(self, layer: Experts) -> None:
        if quantizing.is_asked_by(self) and not vars(layer).get(_PROCESSED):
            quantizing.quantize(self, layer)
        vars(layer)[_PROCESSED] = True
        if self.weights is None:
            self._prepare(layer)
        else:
            self.weights.adopt()

    def apply(
        self, layer: Experts, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **shared: object
    ) -> Tensor:
        """`shared` are the shared experts, which some all-to-all backends run while they wait."""
        weights = self.weights
        assert weights is not None
        weights.take_back()
        graphs.before_each_replay(weights.take_back, x.device)
        return self.moe_kernel.apply(
            x,
            *weights.matrices,
            topk_weights,
            topk_ids,
            activation=layer.activation,
            global_num_experts=layer.global_num_experts,
            expert_map=layer.expert_map,
            apply_router_weight_on_input=layer.apply_router_weight_on_input,
            **shared,
        )

    def _prepare(self, layer: Experts) -> None:
        config = importlib.import_module("vllm.config").get_current_vllm_config()
        if config.load_config.load_format == "dummy" and not quantizing.is_asked_by(self):
            parameters.make_scales_valid(layer)
        options = Options(chosen_backend(), "auto", None, _hints(layer))
        self.weights = SharedWeights(layer, options, getattr(self, "use_a16", False))
        self.moe_quant_config = kernel.quant_config()
        self.moe_kernel = kernel.around(self.weights.prepared, layer)


def extended(theirs: object) -> object:
    """Return vLLM's method with our part in place."""
    kind: type = type(theirs)
    ours: object = object.__new__(_subclass_of(kind))
    vars(ours).update(vars(theirs), experts_cls=kernel.experts_class())
    return ours


@functools.cache
def _subclass_of(kind: type) -> type:
    return type(kind.__name__, (Method, kind), {})  # vLLM's weight loader goes by that name.


def _hints(layer: Experts) -> Hints:
    config, parallel = layer.moe_config, layer.moe_config.moe_parallel_config
    is_positive = config.routing_method.name in _POSITIVE_ROUTINGS
    return Hints(
        tune_max_num_tokens=config.max_num_tokens * parallel.dp_size * parallel.pcp_size,
        batch_invariant=bool(importlib.import_module("vllm.envs").VLLM_BATCH_INVARIANT),
        positive_weights=is_positive and layer.routed_scaling_factor > 0,
    )
