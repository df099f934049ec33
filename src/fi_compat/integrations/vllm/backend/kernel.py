"""A prepared layer as one of vLLM's modular experts, between vLLM's own dispatch and combine."""

import functools
import importlib
from types import ModuleType

from torch import Tensor

from fi_compat.integrations.vllm.backend import NAME
from fi_compat.integrations.vllm.backend.protocols import Experts, Kernel
from fi_compat.layer.call import Layer, fp8_moe

_Shape = tuple[int, ...]


def _vllm(name: str) -> ModuleType:
    return importlib.import_module(f"vllm.model_executor.layers.fused_moe.{name}")


def _is_decided_already(*arguments: object) -> bool:
    """vLLM requires these answers of any experts, but eligibility.py has given them."""
    return True


class _ModularExperts:
    layer: Layer
    expects_unquantized_inputs = True
    _supports_current_device = _supports_no_act_and_mul = staticmethod(_is_decided_already)
    _supports_quant_scheme = _supports_activation = staticmethod(_is_decided_already)
    _supports_parallel_config = staticmethod(_is_decided_already)

    @staticmethod
    def activation_format() -> object:
        """A row for each token. A row of padding may hold anything, and has only ids of -1."""
        return _vllm("modular_kernel").FusedMoEActivationFormat.PaddedStandard

    def router_weight_application(self) -> object:
        """A router that weights the input leaves that to us, and not to the dispatch."""
        return _vllm("modular_kernel").RouterWeightApplication.GEMM1

    def finalize_weight_and_reduce_impl(self) -> object:
        return _already_summed()

    def workspace_shapes(
        self, tokens: int, rows: int, hidden: int, *others: object
    ) -> tuple[_Shape, _Shape, _Shape]:
        """Of two workspaces, which we do without, and of the output."""
        return (0,), (0,), (tokens, hidden)

    def apply(
        self,
        output: Tensor,
        hidden_states: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        **known_to_the_layer: object,
    ) -> None:
        fp8_moe(hidden_states, self.layer, topk_ids=topk_ids, topk_weights=topk_weights, out=output)


@functools.cache
def _already_summed() -> object:
    return _vllm("topk_weight_and_reduce").TopKWeightAndReduceNoOP()


@functools.cache
def experts_class() -> type:
    """vLLM logs its name as the layer's backend."""
    return type(NAME, (_ModularExperts, _vllm("modular_kernel").FusedMoEExpertsModular), {})


def quant_config() -> object:
    """It tells the dispatch to send tokens as they are. We quantise them, and hold the scales."""
    return _vllm("config").FUSED_MOE_UNQUANTIZED_CONFIG


def around(prepared: Layer, layer: Experts) -> Kernel:
    made = _vllm("oracle.base").make_moe_kernel(
        quant_config(),
        layer.moe_config,
        experts_class(),
        layer._expert_routing_tables(),  # noqa: SLF001
        prepare_finalize_kwargs={"input_dtype": layer.moe_config.in_dtype},
    )
    made.fused_experts.layer = prepared
    kernel: Kernel = made
    return kernel
