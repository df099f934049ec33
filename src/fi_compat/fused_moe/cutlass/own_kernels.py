"""Brings an FP8 call into the terms of our own backends, with the weights where they lie."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.fused_moe.arguments import Arguments
from fi_compat.fused_moe.cutlass.describe import BIASES, WEIGHTS, Description
from fi_compat.fused_moe.enums import ActivationType
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.spec.activations import Activation, GeGLU, ReLU2, SwiGLU, SwiGLUStep, halves
from fi_compat.tensors import ExpertTensors, Projection

_ACTIVATIONS: dict[ActivationType, type[Activation]] = {
    ActivationType.Swiglu: SwiGLU,
    ActivationType.SwigluBias: SwiGLU,
    ActivationType.SwigluStep: SwiGLUStep,
    # The exact GELU is within 0.0005 of its tanh form, far less than FP8's rounding.
    ActivationType.Geglu: GeGLU,
    ActivationType.GegluTanh: GeGLU,
    ActivationType.Relu2: ReLU2,
}
_TERMS = {
    "fc1_expert_biases": "gate_up_bias",
    "fc2_expert_biases": "down_bias",
    "swiglu_alpha": "alpha",
    "swiglu_beta": "beta",
    "swiglu_limit": "limit",
}
_LEAST_DIVISOR = 1e-30


def objections(description: Description, given: Arguments) -> Iterator[str]:
    """Why our backends cannot be asked about this layer."""
    if description.activation not in _ACTIVATIONS:
        yield f"our kernels have no {description.activation.name} activation"
    _, hidden, inner = given[WEIGHTS[1]].shape
    if description.call.kind.has_block_scales and (hidden % BLOCK or inner % BLOCK):
        yield f"its sizes, {hidden} and {inner}, are not whole blocks of {BLOCK}"


def layer_spec(description: Description, given: Arguments) -> LayerSpec:
    activation = _ACTIVATIONS[description.activation]
    w1, (experts, hidden, inner) = given[WEIGHTS[0]], given[WEIGHTS[1]].shape
    meaning = f"from {WEIGHTS[1]} and activation_type {description.activation.name}"
    checks.tensor(
        WEIGHTS[0], w1, checks.FP8, (experts, halves(activation) * inner, hidden), meaning
    )
    terms = {_TERMS[name] for name in description.terms}
    if given["tp_rank"]:  # The ranks' outputs are summed, so only the first adds this bias.
        terms.discard("down_bias")
    shape = experts, hidden, inner
    return description.call.layer(shape, given["ep_rank"], activation, frozenset(terms))


def tensors_of(spec: LayerSpec, given: Arguments) -> ExpertTensors:
    """Made anew for each call, so that scales which are updated in place are read afresh."""
    w1, w2 = given[WEIGHTS[0]], given[WEIGHTS[1]]
    scales = [_readable(each) for each in given["quant_scales"][:3]]
    if spec.static_scales:
        gate, requantize, down = scales
        # Without a gate, this factor is applied after the activation.
        up = gate * requantize if spec.activation.gated else requantize.expand_as(gate).contiguous()
        first, second = Projection(w1, None, up, gate), Projection(w2, None, down)
    else:
        first, second = (
            Projection(w1, _as_grid(scales[0], w1)),
            Projection(w2, _as_grid(scales[1], w2)),
        )
    return _with_terms(spec, given, first, second) if spec.terms else ExpertTensors(first, second)


def _readable(scale: Tensor) -> Tensor:
    """Asking takes less host time than making a view."""
    return (
        scale if scale.is_contiguous() and not scale.requires_grad else scale.detach().contiguous()
    )


def _as_grid(scale: Tensor, values: Tensor) -> Tensor:
    return scale if scale.ndim == 3 else scale.view(len(values), -1, values.shape[2] // BLOCK)


def _with_terms(
    spec: LayerSpec, given: Arguments, first: Projection, second: Projection
) -> ExpertTensors:
    """This function applies terms after the scales, and a `Projection` holds them as before."""

    def term(argument: str, scale: Tensor | None) -> Tensor | None:
        if _TERMS[argument] not in spec.terms:
            return None
        values: Tensor = given[argument].detach().float().contiguous()
        if scale is None:
            return values
        divisor = scale.clamp_min(_LEAST_DIVISOR)
        return values / (divisor[:, None] if argument in BIASES else divisor)

    gate = first.gate_global_scale
    first = first._replace(
        alpha=term("swiglu_alpha", None),
        raw_beta=term("swiglu_beta", gate),
        raw_limit=term("swiglu_limit", gate),
        raw_bias=term(BIASES[0], gate),
    )
    return ExpertTensors(first, second._replace(raw_bias=term(BIASES[1], second.global_scale)))


def unit_scale(spec: LayerSpec, device: torch.device) -> Tensor | None:
    """For per-tensor input, whose scale is already in the experts' factors."""
    return torch.ones((1, 1), dtype=torch.float32, device=device) if spec.static_scales else None
