"""Reads and checks what stays the same from call to call: weights, scales, ranks and options."""

import operator
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat import checks, features
from fi_compat.errors import InputError, MisreadInputError, warn_once
from fi_compat.fused_moe.arguments import Arguments
from fi_compat.fused_moe.enums import ActivationType, by_name
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, gpus, parts
from fi_compat.versions.cutlass import call as cutlass
from fi_compat.versions.cutlass.call import Call, Kind

WEIGHTS = "fc1_expert_weights", "fc2_expert_weights"
BIASES = "fc1_expert_biases", "fc2_expert_biases"
SWIGLU_TERMS = "swiglu_alpha", "swiglu_beta", "swiglu_limit"
_FP32 = (torch.float32,)
_TERMS_TAKEN = {
    ActivationType.Swiglu: SWIGLU_TERMS,
    ActivationType.SwigluBias: SWIGLU_TERMS,
    ActivationType.SwigluStep: ("swiglu_limit",),
    # FlashInfer decides about these two: one refuses the terms, and the other has a use for them.
    ActivationType.ClampedRelu2: SWIGLU_TERMS,
    ActivationType.PowLU: SWIGLU_TERMS,
}
_settings = operator.itemgetter(
    *("output_dtype", "tp_size", "tp_rank", "ep_size", "ep_rank", "activation_type"),
    *("use_deepseek_fp8_block_scale", "use_w4_group_scaling", "use_mxfp8_act_scaling"),
)
_tensors = operator.itemgetter(*WEIGHTS, *BIASES, *SWIGLU_TERMS)


class Description(NamedTuple):
    call: Call
    activation: ActivationType
    terms: tuple[str, ...]
    """The biases and SwiGLU terms that are given, and that the activation uses."""


def outline(given: Arguments) -> object:
    """What must be the same for a description to stand."""
    x, ids, scales = given["input"], given["token_selected_experts"], given["quant_scales"]
    try:
        tensors = [
            None if each is None else (each.shape, each.dtype, each.device, each.is_contiguous())
            for each in (*_tensors(given), *(() if scales is None else scales))
        ]
        # Members of different enums compare equal by number, so the type is a part of this.
        return _settings(given), type(given["activation_type"]), x.dtype, ids.shape[1:], tensors
    except (AttributeError, TypeError, RuntimeError):
        describe(given)  # Finds the cause, which costs a sound call no time.
        raise


def describe(given: Arguments) -> Description:
    x, ids = (checks.dense(name, given[name]) for name in ("input", "token_selected_experts"))
    if ids.ndim != 2 or not ids.shape[1]:
        raise checks.wrong_shape("token_selected_experts", ids, "[tokens, top_k]")
    w1, w2 = (_checked_weights(name, given[name]) for name in WEIGHTS)
    checks.tensor(WEIGHTS[1], w2, (w1.dtype,), device=w1.device)
    kind = _kind(given, x, w1)
    tp_size, ep_size = _checked_ranks(given, "tp"), _checked_ranks(given, "ep")
    call = Call(features.probe(), gpus.of_device(w1.device), kind, ids.shape[1], tp_size, ep_size)
    _check_output_type(given["output_dtype"], x, kind)
    _check_scales(given["quant_scales"], kind, w1, w2)
    activation = by_name(ActivationType, "activation_type", given["activation_type"])
    return Description(call, activation, _checked_terms(given, activation, w1, w2))


def _kind(given: Arguments, x: Tensor, weights: Tensor) -> Kind:
    if given["use_w4_group_scaling"]:
        return cutlass.MIXED_INPUT
    if given["use_mxfp8_act_scaling"] or not weights.is_floating_point():
        return cutlass.MICROSCALED
    if given["use_deepseek_fp8_block_scale"]:
        checks.tensor(f"{WEIGHTS[0]}, with use_deepseek_fp8_block_scale,", weights, checks.FP8)
        checks.tensor("input, which block FP8 quantises inside the call,", x, checks.HALVES)
        return cutlass.BLOCK
    if weights.dtype != fp8.DTYPE:
        return cutlass.UNQUANTIZED
    if x.dtype != fp8.DTYPE:
        raise MisreadInputError(
            f"input is {x.dtype} and the weights are FP8. Quantise the input for per-tensor "
            "scales, or pass use_deepseek_fp8_block_scale=True for block scales."
        )
    return cutlass.PER_TENSOR


def _checked_weights(name: str, given: object) -> Tensor:
    weights = checks.dense(name, given)
    checks.loaded(f"{name} is", weights)
    if weights.ndim != 3 or not weights.numel():
        raise checks.wrong_shape(name, weights, "[local experts, rows, columns], none of them 0")
    if not weights.is_contiguous():
        raise MisreadInputError(
            f"{name} must be contiguous, since FlashInfer ignores strides. "
            "Call .contiguous() on it once, at load."
        )
    return weights


def _checked_ranks(given: Arguments, split: str) -> int:
    size = checks.integer(f"{split}_size", given[f"{split}_size"], least=1)
    if (rank := checks.integer(f"{split}_rank", given[f"{split}_rank"], least=0)) >= size:
        raise InputError(
            f"{split}_rank is {rank}; expected less than {split}_size, which is {size}."
        )
    return size


def _check_output_type(dtype: object, x: Tensor, kind: Kind) -> None:
    allowed = checks.FLOATS if kind.writes_input_type else checks.HALVES
    if dtype not in allowed:
        raise InputError(f"output_dtype is {dtype!r}; expected {' or '.join(map(str, allowed))}.")
    if kind.writes_input_type and dtype != x.dtype:
        raise MisreadInputError(
            f"output_dtype is {dtype}, but for {kind.title} weights FlashInfer writes the input's "
            f"{x.dtype}. Pass that, and convert the result."
        )


def _check_scales(given: object, kind: Kind, w1: Tensor, w2: Tensor) -> None:
    if not isinstance(given, list | tuple | None):
        raise InputError(f"quant_scales must be a list of tensors, not {type(given).__name__}.")
    scales = {f"quant_scales[{place}]": each for place, each in enumerate(given or ())}
    experts, one = (len(w1),), ((), (1,))
    wanted: list[tuple[str, tuple[tuple[int, ...], ...]]]
    if kind.has_block_scales:
        wanted = [("a scale per 128 x 128 weights", _block_grids(each)) for each in (w1, w2)]
    elif kind.has_static_scales:
        wanted = [
            ("each expert's first weight scale times the input's scale", (experts,)),
            ("one over the intermediate values' scale", (*one, experts)),
            ("each expert's second weight scale times the intermediate values' scale", (experts,)),
            ("the input's scale", one),
        ]
    else:
        for name, scale in scales.items():
            checks.dense(name, scale)
        return
    if len(scales) != len(wanted):
        raise InputError(f"quant_scales holds {len(scales)}; {kind.title} expects {len(wanted)}.")
    for (name, given_scale), (meaning, shapes) in zip(scales.items(), wanted, strict=True):
        scale = checks.tensor(name, given_scale, _FP32, device=w1.device)
        if scale.shape not in shapes:
            raise checks.wrong_shape(name, scale, f"{list(shapes[0])}, that is {meaning}")


def _block_grids(weights: Tensor) -> tuple[tuple[int, ...], ...]:
    """FlashInfer reads a flattened table just as well."""
    experts, down, across = len(weights), *(parts(size, BLOCK) for size in weights.shape[1:])
    return (experts, down, across), (experts, down * across), (experts * down * across,)


def _checked_terms(
    given: Arguments, activation: ActivationType, w1: Tensor, w2: Tensor
) -> tuple[str, ...]:
    terms = [name for name in (*BIASES, *SWIGLU_TERMS) if given[name] is not None]
    for name, weights in zip(BIASES, (w1, w2), strict=True):
        if name in terms:
            meaning = "a value for each local expert and row of its weights"
            checks.tensor(name, given[name], checks.FLOATS, weights.shape[:2], meaning, w1.device)
    for name in (each for each in SWIGLU_TERMS if each in terms):
        meaning = "a value for each local expert"
        checks.tensor(name, given[name], _FP32, w1.shape[:1], meaning, w1.device)
        if name not in _TERMS_TAKEN.get(activation, ()):
            warn_once(f"{name} has no effect on {activation.name}, here as in FlashInfer 0.7.8.")
            terms.remove(name)
    return tuple(terms)
