"""Reads a positional call in the order of whichever release it was written for.

The values tell the orders apart: a tile size is no routing method, and a flag is no token count.
torch.compile traces this code, so it keeps to plain dicts, tuples and comparisons.
"""

import inspect
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fi_compat.errors import InputError
from fi_compat.fused_moe.enums import Fp8QuantizationType, RoutingMethodType
from fi_compat.fused_moe.orders import OLDER, Order

Named = Mapping[str, Any]

_NEWEST = "the newest release"
_SPEED_ONLY = {"tile_tokens_dim", "enable_pdl", "tune_max_num_tokens"}
# An 8 may be Sigmoid or a tile size, and a False do_finalize or enable_pdl.
_SETTLED_BY_THE_NEXT = {"routing_method_type", "do_finalize"}
_METHODS, _QUANTIZATIONS = (
    tuple(map(int, kind)) for kind in (RoutingMethodType, Fp8QuantizationType)
)


class Reader:
    """Names the positional arguments of one function."""

    def __init__(self, function: Callable[..., object]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self._name = function.__name__
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self.stable = tuple(p.name for p in parameters if p.default is p.empty)
        """The arguments that every release takes first, in this order."""
        newest = tuple(p.name for p in parameters if p.kind is not p.KEYWORD_ONLY)
        older = OLDER.get(self._name, {})
        self.orders = {_NEWEST: newest} | {k: self.stable + order for k, order in older.items()}

    def read(self, args: Sequence[object], kwargs: Named) -> Named:
        if len(args) <= len(self.stable):
            return dict(**_leading(self.stable, args), **kwargs)
        fitting = {
            releases: call
            for releases, order in self.orders.items()
            if (call := named(order, args, kwargs)) and self.fits(order, args, call)
        }
        if not fitting:
            raise self._refusal(args, "fit the order of no FlashInfer release")
        (releases, first), *others = fitting.items()
        if releases == _NEWEST and self.orders[_NEWEST][len(args) - 1] not in _SETTLED_BY_THE_NEXT:
            return first
        for other_releases, other in others:
            if self._meaning(other) != self._meaning(first):
                both = (
                    f"{', '.join(self.orders[each][len(self.stable) : len(args)])} as in {each}"
                    for each in (releases, other_releases)
                )
                raise self._refusal(args, f"may mean {', or '.join(both)}")
        return first

    def fits(self, order: Order, args: Sequence[object], call: Named) -> bool:
        """Can each positional argument that releases disagree about be what `order` calls it?"""
        positional = order[len(self.stable) : len(args)]
        return all(_can_be(name, call, positional) for name in positional)

    def _meaning(self, call: Named) -> dict[str, object]:
        """The optional arguments that decide the result."""
        unused = _SPEED_ONLY | ({"routing_method_type"} if "topk_ids" in call else set())
        given = self._defaults | dict(call)
        return {
            name: id(given[name]) if isinstance(given[name], Tensor) else given[name]
            for name in self._defaults
            if name not in unused
        }

    def _refusal(self, args: Sequence[object], problem: str) -> InputError:
        values = ", ".join(
            "a tensor" if isinstance(each, Tensor) else repr(each)
            for each in args[len(self.stable) :]
        )
        return InputError(
            f"The arguments of {self._name} after {self.stable[-1]} ({values}) {problem}. "
            "Pass them by keyword."
        )


def named(order: Order, args: Sequence[object], kwargs: Named) -> dict[str, Any] | None:
    """Return all arguments by name, or None where Python would not bind them to `order`."""
    call = _leading(order, args)
    binds = len(call) == len(args) and not any(name in call for name in kwargs)
    return {**call, **kwargs} if binds else None


def _leading(order: Order, args: Sequence[object]) -> dict[str, Any]:
    """PyTorch 2.7's compiler cannot trace a zip of unequal lengths."""
    return {name: args[place] for place, name in enumerate(order[: len(args)])}


def _can_be(name: str, call: Named, positional: Order) -> bool:
    value = call[name]
    is_number = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    is_plain = type(value) is int  # Not a member of an enum, which says what it is.
    match name:
        case "tile_tokens_dim":
            method_is_named = (
                "routing_method_type" in call and "routing_method_type" not in positional
            )
            is_tile = is_plain and (method_is_named or (value >= 8 and value % 8 == 0))
            return value is None or is_tile
        case "routing_method_type":
            return value in _METHODS if is_plain else not (value is None or isinstance(value, bool))
        case "use_shuffled_weight" | "do_finalize" | "use_packed_weights" | "use_wfp4afp8_humming":
            return isinstance(value, bool)
        case "weight_layout":
            return not isinstance(value, bool)
        case "tune_max_num_tokens":
            return is_number
        case "enable_pdl":
            return value is None or isinstance(value, bool)
        case "fp8_quantization_type":
            return (
                value in _QUANTIZATIONS
                if is_plain
                else not (value is None or isinstance(value, bool))
            )
        case "activation_type":  # No release has a kernel for the two that GatedActType numbers.
            return value > 1 if is_plain else not (value is None or isinstance(value, bool))
        case "gated_act_type":
            return is_number and value in (0, 1)
        case "num_fused_shared_experts":
            return not value or (is_number and value == _spare_experts(call))
        case "output":
            return value is None or isinstance(value, Tensor)
        case "gemm1_lora_delta":
            return value is None or (isinstance(value, Tensor) and value.ndim != 2)
        case "per_token_scale":
            return value is None or (isinstance(value, Tensor) and value.dtype != torch.bfloat16)
    return True


def _spare_experts(call: Named) -> int:
    """Fused shared experts lie behind the routed ones."""
    routed: int = call["local_num_experts"]
    return len(call["gemm1_weights"]) - routed
