"""Takes the options whose arithmetic we know into the layer: activations, terms and MXFP8.

They then run on every backend, and are self-checked. Beside an option that only FlashInfer knows,
all of them stay options, and reach FlashInfer as they are.
"""

from dataclasses import fields
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.fused_moe.arguments import Arguments, Inputs
from fi_compat.fused_moe.describe import Arithmetic, Settings
from fi_compat.fused_moe.enums import ActivationType, Fp8QuantizationType
from fi_compat.spec import BLOCK
from fi_compat.spec.activations import BIASES, Activation, GeGLU
from fi_compat.spec.formats import MX_GROUP
from fi_compat.tensors import ExpertTensors
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.kernels import EMULATED, TERMS

_ACTIVATIONS: dict[ActivationType, type[Activation]] = {
    ActivationType[member]: kind for kind, member in kernels.ACTIVATION_TYPES.items()
} | {ActivationType.GegluTanh: GeGLU}
_KNOWN = {"activation_type", "fp8_quantization_type", *kernels.BY_EXPERT, *EMULATED}


class LayerCall(NamedTuple):
    settings: tuple[Any, ...]
    tensors: ExpertTensors
    arithmetic: Arithmetic
    options: Arguments | None


def taken_into_layer(
    given: tuple[Any, ...], tensors: ExpertTensors, inputs: Inputs, options: Arguments
) -> LayerCall | None:
    """None where the options are to stay as they are."""
    if options.keys() <= EMULATED or not options.keys() <= _KNOWN:
        return None
    settings = Settings(*given)
    activation = _ACTIVATIONS.get(options.get("activation_type", ActivationType.Swiglu))
    terms = frozenset(name for name, (argument, _) in TERMS.items() if argument in options)
    if activation is None or terms.difference(BIASES, (each.name for each in fields(activation))):
        return None
    if "fp8_quantization_type" in options:
        is_mxfp8 = options["fp8_quantization_type"] is Fp8QuantizationType.MxFp8
        if not (is_mxfp8 and _lies_as_mxfp8(settings, tensors, *inputs[:2])):
            return None
        settings = settings._replace(kernel=kernels.MXFP8)
    try:
        tensors = _with_terms(tensors, terms, options)
    except InputError:
        if settings.kernel.takes_fp4:  # Those functions check nothing, so the call may be sound.
            return None
        raise
    rest = {name: each for name, each in options.items() if name in EMULATED}
    return LayerCall(tuple(settings), tensors, Arithmetic(activation, terms), rest or None)


def _with_terms(tensors: ExpertTensors, terms: frozenset[str], options: Arguments) -> ExpertTensors:
    sides = {"first": tensors.first, "second": tensors.second}
    for name in terms:
        argument, place = TERMS[name]
        side, field = place.split(".")
        shape, meaning = sides[side].values.shape, "a value for each local expert"
        wanted = (shape[0], shape[-2]) if name in BIASES else shape[:1]
        meaning += " and row of its weights" * (name in BIASES)
        term = checks.tensor(
            argument, options[argument], (torch.float32,), wanted, meaning, tensors.device
        )
        sides[side] = sides[side]._replace(**{field: term.detach().contiguous()})
    return tensors._replace(first=sides["first"], second=sides["second"])


def _lies_as_mxfp8(settings: Settings, tensors: ExpertTensors, x: object, x_scale: object) -> bool:
    pairs = (x, x_scale), tensors.first[:2], tensors.second[:2]
    return (settings.use_shuffled_weight and not settings.weight_layout) and all(
        isinstance(values, Tensor)
        and isinstance(scales, Tensor)
        and scales.dtype == torch.uint8
        and values.shape[-1] % BLOCK == 0
        and scales.shape == (*values.shape[:-1], values.shape[-1] // MX_GROUP)
        for values, scales in pairs
    )
