"""What a checkpoint's headers say of one layer: its format, and where its tensors are."""

from typing import NamedTuple

from fi_compat.checkpoints import gate_names, matrix, names
from fi_compat.checkpoints.gate_names import GateNames
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError
from fi_compat.models.description import Model, default_format
from fi_compat.models.quantization import Place, Scheme
from fi_compat.spec import Format


class Outline(NamedTuple):
    block: names.Block
    gate: GateNames
    scheme: Scheme
    quantized: bool
    """Otherwise the weights are floats, to be quantised to the scheme's format."""
    warnings: list[str]


def read(
    tensors: Tensors,
    model: Model,
    found: names.Found,
    is_hashed: bool,
    expert: int = 0,
    asked: Format | None = None,
) -> Outline:
    """Other ranks' shards may not be here, so `expert` is the one that tells the dtype."""
    described = model.described
    sizes = described.num_experts, described.hidden_size, described.intermediate_size
    block = names.Block(tensors, found, sizes, model.family)
    first = block.first_values(expert)
    quantized = tensors.dtype(first) not in matrix.FLOATS
    scheme = _stored(model, asked, tensors, block, first) if quantized else _target(model, asked)
    held, warnings = scheme.format, []
    if scheme.static and not block.has_any(matrix.INPUT_SCALE):
        scheme = Scheme(held)
        warnings.append(
            f"{tensors.origin}: the config announces calibrated input scales, and these experts "
            "have none. They are loaded as weight-only, for a kernel that needs none."
        )
    if not held.global_scale and block.has_any(matrix.GLOBAL_SCALE):
        raise InputError(
            f"{tensors.origin}: the experts under {block.prefix} have a "
            f"{' or '.join(matrix.GLOBAL_SCALE)}, which only NVFP4 has, and leaving it out would "
            "change the result. Check that the config belongs to these weights."
        )
    if held.weight_scale.columns and described.hidden_size % held.unit:
        raise InputError(
            f"{tensors.origin}: hidden_size is {described.hidden_size}; the {held.name} format "
            f'needs a multiple of {held.unit}. Float weights can take format="per-channel".'
        )
    gate = gate_names.find(tensors, block, model, is_hashed)
    if gate.expert_factors and held.is_microscaled and not held.global_scale:
        raise InputError(
            f"{tensors.origin} has a per_expert_scale, which {held.title}'s powers of two cannot "
            "hold. Use NVFP4, or an FP8 format other than MXFP8."
        )
    if block.name((gate_names.IMAGE_BIAS,)):
        warnings.append(
            f"{tensors.origin}: load_layer's router is for text tokens. Route image tokens with "
            f"describe_model(...).router(bias), where bias is the layer's {gate_names.IMAGE_BIAS}."
        )
    return Outline(block, gate, scheme, quantized, warnings)


def _stored(
    model: Model, asked: Format | None, tensors: Tensors, block: names.Block, name: str
) -> Scheme:
    scheme = model.quantization.scheme(Place.of(block.prefix), block.prefix)
    if scheme is None:
        cause = (
            "the config has no quantization_config, and there is no hf_quant_config.json. Restore "
            "the missing one"
            if model.quantization.config is None
            else "the config gives this layer no format. Check that it belongs to these weights"
        )
        raise InputError(f"{tensors.origin}: {name} has dtype {tensors.dtype(name)}, but {cause}.")
    if asked not in (None, scheme.format):
        raise InputError(
            f"format is {asked and asked.name!r}, but {tensors.origin} is already quantised as "
            f"{scheme.format.name!r}, and requantising would cost accuracy. Leave format out."
        )
    return scheme


def _target(model: Model, asked: Format | None) -> Scheme:
    """A quantised checkpoint, too, may keep some of its layers in float."""
    if asked is not None and asked.needs_calibration:
        raise InputError(
            f"format is {asked.name!r}, which needs calibrating, and these weights are floats. "
            f"Choose an FP8 format, or use {asked.name.title()}Weights.quantize(gate_up, down, "
            "sample=x)."
        )
    # What the publisher kept out of four bits is not brought down to them unasked.
    like_the_rest = (each.format for each in model.schemes if each.format.element == "e4m3")
    sizes = model.described.hidden_size, model.described.intermediate_size
    return Scheme(asked or next(like_the_rest, default_format(*sizes)))
