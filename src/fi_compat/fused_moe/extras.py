"""The optional arguments that change what a drop-in call computes or returns."""

import enum
from typing import Any

from torch import Tensor

from fi_compat import features
from fi_compat.errors import UnsupportedError
from fi_compat.fused_moe.enums import GATED_ACT_TYPES, ActivationType, Fp8QuantizationType, by_name
from fi_compat.spec import LayerSpec
from fi_compat.tensors import hidden_size
from fi_compat.versions import library
from fi_compat.versions.trtllm import kernels

_ENUMS: dict[str, type[enum.IntEnum]] = {
    "activation_type": ActivationType,
    "fp8_quantization_type": Fp8QuantizationType,
}
_DEFAULTS: dict[str, object] = {
    "do_finalize": True,
    "num_fused_shared_experts": 0,
    "activation_type": ActivationType.Swiglu,
    "fp8_quantization_type": Fp8QuantizationType.DeepSeekFp8,
}


class Extras:
    """The names of one function's extras, in the order in which it passes their values."""

    def __init__(self, *names: str) -> None:
        self._names = names
        self._unset: tuple[object, ...] = ()

    def that_are_set(
        self, values: tuple[object, ...], x: Tensor, intermediate: int
    ) -> dict[str, Any] | None:
        """Return those that ask for something, by name."""
        # Most callers pass the same unset values every time. One comparison tells that.
        if values == self._unset:
            return None
        neutral = _DEFAULTS | {"valid_intermediate_size": intermediate}
        if isinstance(x, Tensor) and x.ndim:
            neutral["valid_hidden_size"] = hidden_size(x)
        options: dict[str, Any] = {}
        sized = False
        for name, given in zip(self._names, values, strict=True):
            value = by_name(_ENUMS[name], name, given) if name in _ENUMS else given
            sized |= name.startswith("valid_") and value is not None
            if value is not None and (name not in neutral or value != neutral[name]):
                options[name] = value
        if not options and not sized:
            self._unset = values
        return options or None


def in_this_build(options: dict[str, Any], spec: LayerSpec) -> dict[str, Any]:
    """Give the options that are enum members this build's names and numbers."""
    spelled = dict(options)
    if "activation_type" in options:
        build = features.probe()
        if "gated_act_type" in build.parameters[kernels.for_layer(spec).function(False)]:
            activation = spelled.pop("activation_type")
            if activation not in GATED_ACT_TYPES:
                raise UnsupportedError(
                    f"activation_type is {activation.name}, but the FP4 functions of FlashInfer "
                    f"{build.version} have only Swiglu and Geglu. Upgrade it."
                )
            spelled["gated_act_type"] = GATED_ACT_TYPES[activation]
    for name in _ENUMS.keys() & spelled.keys():
        spelled[name] = library.member(_ENUMS[name].__name__, spelled[name].name)
    return spelled
