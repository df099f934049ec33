"""SGLang names every activation that it knows to look up one, and older builds lack some."""

import functools
from types import ModuleType

from fi_compat.integrations.common import hooks

_MEMBERS = {
    ("silu", True): "Swiglu",
    ("gelu", True): "Geglu",
    ("situ", True): "Situ",
    ("silu", False): "Silu",
    ("gelu", False): "Gelu",
    ("relu2", False): "Relu2",
}


def install() -> None:
    hooks.after_import("sglang.srt.layers.moe.moe_runner.flashinfer_trtllm", _look_up_one_alone)


def _look_up_one_alone(runner: ModuleType) -> None:
    look_up = getattr(runner, "get_activation_type", None)
    if look_up is None:
        return

    @functools.cache
    def get_activation_type(activation: str, is_gated: bool = True) -> int:
        from fi_compat.versions import library

        try:
            return int(look_up(activation, is_gated))
        except AttributeError:
            if (name := _MEMBERS.get((activation, is_gated))) is None:
                raise
        # The build has an enum, or SGLang would have found every name in ours.
        return library.member("ActivationType", name).value

    vars(runner)["get_activation_type"] = get_activation_type
