"""The operator that torch.compile sees in place of a drop-in call.

It names the function and its arguments, and makes the eager call when it runs. So planning happens
then and not while tracing, and a saved program needs only that this module is imported.
"""

import enum
import importlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from fi_compat.fused_moe import enums
from fi_compat.fused_moe.arguments import unwritten_results
from fi_compat.tensors import hidden_size
from fi_compat.versions import library
from fi_compat.versions.cutlass.call import FUNCTION as CUTLASS_FUNCTION

# These return more than the operator does, or hold objects that it cannot take.
_EAGER_ONLY = (
    *("gemm1_lora_delta", "fc2_input_out", "routing_metadata", "nvfp4_4over6"),
    *("localized_weights", "localized_streams", "profile_ids"),
)


def can_trace(arguments: Mapping[str, Any]) -> bool:
    return (
        all(arguments.get(name) is None for name in _EAGER_ONLY)
        and all(isinstance(each, Tensor) for each in arguments.get("quant_scales") or ())
        and arguments.get("backend", "cutlass") == "cutlass"
    )


def call(
    function: str, arguments: Mapping[str, Any], rebound: bool = False
) -> Tensor | list[Tensor]:
    """Runs under tracing. `rebound`: call what `rebind()` has exported under that name."""
    output, replay = arguments.get("output"), arguments.get("routing_replay_out")
    names: list[str] = []
    tensors: list[Tensor] = []
    integers: list[int] = []
    floats: list[float] = []
    for name, value in arguments.items():
        if name == "output" or name == "routing_replay_out" or name == "backend":
            continue
        if isinstance(value, (tuple, list)):  # PyTorch 2.7 cannot trace a union of types.
            names.append(f"{name}=list.{len(value)}" if name == "quant_scales" else f"{name}=pair")
            tensors += [each.detach() for each in value]
        elif isinstance(value, Tensor):
            names.append(f"{name}=tensor")
            tensors.append(value.detach())
        elif isinstance(value, enum.Enum):
            names.append(f"{name}={type(value).__name__}.{value.name}")
        elif isinstance(value, torch.dtype) or value is None or isinstance(value, bool):
            names.append(f"{name}={value}")
        elif isinstance(value, float):
            names.append(f"{name}=float")
            floats.append(value)
        else:
            names.append(f"{name}=integer")
            integers.append(value)
    results: list[Tensor] = _operator(
        function, ",".join(names), tensors, integers, floats, rebound, replay is not None
    )
    if replay is not None:
        ids, results = results[-1], results[:-1]
        replay[: ids.shape[0]] = ids
    if len(results) > 1:
        return results
    result = results[0] if output is None else output.copy_(results[0])
    if function == CUTLASS_FUNCTION:
        return [result, *unwritten_results(result, arguments["fc2_expert_weights"].shape[0])]
    return [result] if "fp4" in function else result


def _arguments(
    names: str, tensors: list[Tensor], integers: list[int], floats: list[float]
) -> dict[str, Any]:
    pools = {"tensor": iter(tensors), "integer": iter(integers), "float": iter(floats)}
    arguments: dict[str, Any] = {}
    for entry in names.split(","):
        name, kind = entry.split("=")
        family, _, member = kind.partition(".")
        if family == "list":
            arguments[name] = [next(pools["tensor"]) for _ in range(int(member))]
        elif family == "torch":
            arguments[name] = getattr(torch, member)
        elif member:
            arguments[name] = enums.member(family, member)
        elif kind == "pair":
            arguments[name] = next(pools["tensor"]), next(pools["tensor"])
        elif kind in pools:
            arguments[name] = next(pools[kind])
        else:
            arguments[name] = {"None": None, "True": True, "False": False}[kind]
    return arguments


def _empty_results(arguments: Mapping[str, Any], replays: bool) -> list[Tensor]:
    if "fc2_expert_weights" in arguments:
        x, hidden = arguments["input"], arguments["fc2_expert_weights"].shape[1]
        return [x.new_empty((x.shape[0], hidden), dtype=arguments["output_dtype"])]
    x, top_k = arguments["hidden_states"], arguments["top_k"]
    tokens, width = x.shape[0], arguments.get("valid_hidden_size") or hidden_size(x)
    shapes = [((tokens, width), torch.bfloat16)]
    if not arguments.get("do_finalize", True):
        choice = arguments.get("topk_ids")
        weights = choice[1].dtype if isinstance(choice, tuple) else torch.bfloat16
        shapes = [((tokens * top_k, width), torch.bfloat16), ((tokens, top_k), weights)]
        shapes.append(((tokens * top_k,), torch.int32))  # type: ignore[arg-type]
    shapes += [((tokens, top_k), torch.int16)] * replays
    return [x.new_empty(shape, dtype=dtype) for shape, dtype in shapes]


def _run(
    function: str,
    names: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[float],
    rebound: bool,
    replays: bool,
) -> list[Tensor]:
    arguments = _arguments(names, tensors, integers, floats)
    results = _empty_results(arguments, replays)
    if replays:
        arguments["routing_replay_out"] = results[-1]
    ours = importlib.import_module("fi_compat.fused_moe")
    returned = (library.exported(function) if rebound else getattr(ours, function))(**arguments)
    returned = [returned] if isinstance(returned, Tensor) else list(returned)
    if arguments.get("do_finalize", True):
        return [returned[0].contiguous(), *results[1:]]
    # How many rows FlashInfer returns depends on its tiles. A graph needs one row for each choice.
    rows, weights, index = returned[0], returned[1], returned[2].flatten()
    torch.index_select(rows, 0, index.clamp_min(0), out=results[0])
    results[1].copy_(weights)
    places = torch.arange(len(index), dtype=torch.int32, device=index.device)
    results[2].copy_(places.masked_fill(index < 0, -1))
    return results


def _fake(
    function: str,
    names: str,
    tensors: list[Tensor],
    integers: list[int],
    floats: list[float],
    rebound: bool,
    replays: bool,
) -> list[Tensor]:
    return _empty_results(_arguments(names, tensors, integers, floats), replays)


_operator = torch.library.custom_op(
    "fi_compat::drop_in",
    _run,
    mutates_args=(),
    schema="(str function, str names, Tensor[] tensors, SymInt[] integers, float[] floats, "
    "bool rebound, bool replays) -> Tensor[]",
)
_operator.register_fake(_fake)
