"""Refuses positional calls that could be in an older release's order.

The parameters without defaults never moved. After them, 0.6.0 removed `tile_tokens_dim`, and
0.6.5, 0.6.13 and 0.6.15 inserted `do_finalize`, `gemm1_lora_delta` and `num_fused_shared_experts`.
The FP4 functions had `do_finalize` from the start, and got `per_token_scale` in 0.6.11.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from fi_compat.errors import InputError
from fi_compat.fused_moe.enums import RoutingMethodType

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def newest_order_only(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    parameters = inspect.signature(function).parameters.values()
    stable = sum(each.default is each.empty for each in parameters)
    movable = [each.name for each in parameters][stable:]
    may_be_older = _fp4_may_be_older if "per_token_scale" in movable else _may_be_older

    @functools.wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        if len(args) > stable:
            given = dict(zip(movable, args[stable:], strict=False))
            for position, name in enumerate(given, start=stable + 1):
                if name in kwargs or may_be_older(name, given, kwargs):
                    raise InputError(
                        f"Positional argument {position} of {function.__name__} is {name} in the "
                        f"newest FlashInfer, but this call may mean {_OLDER.get(name, 'another')}, "
                        f"as older releases had it. Pass arguments {stable + 1} onwards by keyword."
                    )
        return function(*args, **kwargs)

    return checked


_OLDER = {
    "routing_method_type": "tile_tokens_dim",
    "use_shuffled_weight": "routing_method_type",
    "weight_layout": "use_shuffled_weight",
    "do_finalize": "enable_pdl",
    "enable_pdl": "tune_max_num_tokens",
    "gemm1_lora_delta": "output",
    "per_token_scale": "output",
    "output": "tune_max_num_tokens",
    "num_fused_shared_experts": "activation_type",
}


def _fp4_may_be_older(
    name: str, given: Mapping[str, object], keywords: Mapping[str, object]
) -> bool:
    value = given[name]
    match name:
        case "do_finalize":
            return not isinstance(value, bool)
        case "per_token_scale":
            return isinstance(value, Tensor) and value.dtype == torch.bfloat16
    return name in ("routing_method_type", "output") and _may_be_older(name, given, keywords)


def _may_be_older(name: str, given: Mapping[str, object], keywords: Mapping[str, object]) -> bool:
    value = given[name]
    match name:
        case "routing_method_type":
            # 8 is both Sigmoid and the usual tile size; only a bool after it settles that.
            settled = isinstance(given.get("use_shuffled_weight", given.get("do_finalize")), bool)
            plain = type(value) is int
            is_tile = plain and (
                value not in list(RoutingMethodType) or (value == 8 and not settled)
            )
            return value is None or is_tile
        case "use_shuffled_weight":
            return not isinstance(value, bool)
        case "weight_layout":
            return isinstance(value, bool)
        case "do_finalize":
            # True gives the same result under either reading.
            alone = "enable_pdl" not in given and "enable_pdl" not in keywords
            return not isinstance(value, bool) or (value is False and alone)
        case "enable_pdl":
            return not isinstance(value, bool | None)
        case "gemm1_lora_delta":
            return isinstance(value, Tensor) and value.ndim == 2
        case "output":
            return not isinstance(value, Tensor | None)
        case "num_fused_shared_experts":
            return bool(value)
    return False
