"""vLLM's `--moe-backend fi_compat`.

vLLM's registry of backends gives the name its place, but only its FP8 layers ask that registry for
a kernel. So each layer's quantisation method is taken over as it is made, whatever its format.
"""

import functools
from collections.abc import Callable
from types import ModuleType

from fi_compat.integrations.engines import hooks

NAME = "fi_compat"


class _OnlyByName:
    """The registry's entry. Under `--moe-backend auto` vLLM asks it, and must not get us."""

    @staticmethod
    def is_supported_config(*arguments: object) -> tuple[bool, str]:
        return False, f"it runs only vLLM's RoutedExperts, and only with --moe-backend {NAME}"


def install() -> None:
    hooks.after_import("vllm.platforms.interface", _register)
    hooks.after_import("vllm.model_executor.layers.fused_moe.routed_experts", _take_over)


def _register(interface: ModuleType) -> None:
    others = interface.Platform.get_moe_backends
    interface.Platform.get_moe_backends = staticmethod(lambda: others() | {NAME: _OnlyByName})


def _take_over(module: ModuleType) -> None:
    from fi_compat.integrations.engines.vllm_backend import choosing
    from fi_compat.integrations.engines.vllm_backend.protocols import Experts

    theirs: Callable[..., object] = vars(module.RoutedExperts)["_get_quant_method"]

    @functools.wraps(theirs)
    def get_quant_method(layer: Experts, *args: object, **kwargs: object) -> object:
        make = functools.partial(theirs, layer, *args, **kwargs)
        return choosing.method_for(layer, make) if layer.moe_config.moe_backend == NAME else make()

    module.RoutedExperts._get_quant_method = get_quant_method  # noqa: SLF001
