"""`load_layer`: from a folder or a hub id to what `prepare` takes."""

import contextlib
import os

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.checkpoints import experts, matrix, names
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError
from fi_compat.models import files
from fi_compat.models.description import ModelDescription, default_format, describe_folder, spec_of
from fi_compat.routers import Router
from fi_compat.spec import Format, formats
from fi_compat.spec.formats import FormatName
from fi_compat.spec.sharding import Ranks
from fi_compat.weights import KINDS, Weights


def load_layer(
    source: str | os.PathLike[str],
    layer: int,
    *,
    device: torch.device | str | int = "cpu",
    format: FormatName | None = None,
    tp_rank: int = 0,
    tp_size: int = 1,
    ep_rank: int = 0,
    ep_size: int = 1,
    revision: str | None = None,
) -> tuple[Weights, Router, Tensor]:
    """Return a layer's routed experts, its router, and its gate as fp32 [experts, hidden].

    `source` is a folder or a hub id. Only this rank's share is read, as `Weights.shard` cuts it.
    Float weights are quantised to `format`. Quantised ones are never requantised.
    """
    layer = checks.integer("layer", layer, least=0)
    ranks, device = Ranks(tp_rank, tp_size, ep_rank, ep_size), _device(device)
    asked = None if format is None else formats.named(format)
    folder = files.locate(source, revision)
    model = describe_folder(folder)
    count, hidden, inner = model.num_experts, model.hidden_size, model.intermediate_size

    with contextlib.closing(Tensors(folder)) as tensors, torch.no_grad():
        block = names.Block(tensors, layer, count, hidden, inner, model.moe_layers)
        # Other ranks' shards may not be here, so one of this rank's experts tells the dtype.
        first = block.gate_values(ranks.experts(count).start)
        quantized = tensors.dtype(first) not in matrix.FLOATS
        held = _stored(model, asked, tensors, first) if quantized else _target(model, asked)
        if held.weight_scale.columns and hidden % held.unit:
            raise InputError(
                f"{folder.name}: hidden_size is {hidden}; the {held.name} format needs a "
                f'multiple of {held.unit}. Float weights can take format="per-channel".'
            )
        share = ranks.share(held, count, inner)
        values = len(share.experts) * 3 * share.width * hidden
        tensors.budget = values // held.values_per_byte // 4

        router, gate = _routing(tensors, block, model, device)
        return experts.assemble(block, model, share, held, quantized, device), router, gate


def _device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:  # A CPU build of torch asserts.
        raise InputError(f"device is {device!r}, which torch cannot use here: {error}") from error


def _stored(model: ModelDescription, asked: Format | None, tensors: Tensors, name: str) -> Format:
    if model.format is None:
        raise InputError(
            f"{tensors.origin}: {name} has dtype {tensors.dtype(name)}, but the config has no "
            "quantization_config, and there is no hf_quant_config.json. Restore the missing one."
        )
    if asked is not None and asked.name != model.format:
        raise InputError(
            f"format is {asked.name!r}, but {tensors.origin} is already quantised as "
            f"{model.format!r}, and requantising would cost accuracy. Leave format out."
        )
    return formats.named(model.format)


def _target(model: ModelDescription, asked: Format | None) -> Format:
    """A quantised checkpoint, too, may keep some of its layers in float."""
    if asked is not None and asked.needs_calibration:
        raise InputError(
            f"format is {asked.name!r}, which needs calibrating, and these weights are floats. "
            "Choose an FP8 format, or use "
            f"{KINDS[asked].__name__}.quantize(gate_up, down, sample=x)."
        )
    rest = None if model.format is None else formats.named(model.format)
    like_the_rest = None if rest is None or rest.needs_calibration else rest
    return asked or like_the_rest or default_format(model.hidden_size, model.intermediate_size)


def _routing(
    tensors: Tensors, block: names.Block, model: ModelDescription, device: torch.device
) -> tuple[Router, Tensor]:
    def read(choices: tuple[str, ...], *shape: int) -> Tensor:
        name = block.name(choices) or block.prefix + choices[0]
        if tensors.shape(name) != shape or tensors.dtype(name) not in matrix.FLOATS:
            raise InputError(
                f"{tensors.origin}: {name} is {tensors.dtype(name)} {list(tensors.shape(name))}; "
                f"going by the config, expected unquantised floats of shape {list(shape)}."
            )
        return tensors.read(name).to(device, torch.float32, copy=True)

    biased = spec_of(model).routing.bias is not None
    if extra := block.name(("gate.bias", "router.bias", *(() if biased else names.BIAS))):
        raise InputError(
            f"{tensors.origin} has {extra}, which the routing of its model_type, "
            f"{model.model_type}, does not use. Check that the config belongs to these weights."
        )
    router = model.router(read(names.BIAS, model.num_experts) if biased else None)
    return router, read(names.GATE, model.num_experts, model.hidden_size)
