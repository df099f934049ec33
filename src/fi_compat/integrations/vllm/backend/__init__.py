"""vLLM's `--moe-backend fi_compat`.

vLLM's registry of backends gives the name its place, but only its FP8 layers ask that registry for
their experts. So each layer's quantisation method is taken over as it is made, whatever its format,
and then builds vLLM's modular kernel around our experts.
"""

import functools
from types import ModuleType

from fi_compat.integrations.common import hooks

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
    """Some models override `_get_quant_method`, so the hook goes on each layer, not the class."""
    from fi_compat.integrations.vllm.backend import eligibility
    from fi_compat.integrations.vllm.backend.protocols import Experts

    build, hook = module.RoutedExperts.__init__, "_get_quant_method"
    if hook not in vars(module.RoutedExperts):
        raise AttributeError(f"vLLM's RoutedExperts has no {hook}.")

    def get_quant_method(layer: Experts, *args: object, **kwargs: object) -> object:
        del vars(layer)[hook]
        make = functools.partial(getattr(layer, hook), *args, **kwargs)
        return (
            eligibility.method_for(layer, make) if layer.moe_config.moe_backend == NAME else make()
        )

    @functools.wraps(build)
    def build_with_the_hook(layer: Experts, *args: object, **kwargs: object) -> None:
        vars(layer)[hook] = functools.partial(get_quant_method, layer)
        build(layer, *args, **kwargs)

    module.RoutedExperts.__init__ = build_with_the_hook
