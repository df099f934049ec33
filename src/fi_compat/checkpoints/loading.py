"""`load_layer`: from a folder or a hub id to what `prepare` takes."""

import contextlib
import os

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.checkpoints import experts, matrix, names
from fi_compat.checkpoints.gate import Gate
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError, warn_once
from fi_compat.models import files
from fi_compat.models.description import Model, default_format, in_folder
from fi_compat.models.quantization import Place, Scheme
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
    mtp: bool = False,
) -> tuple[Weights, Router, Tensor]:
    """Return a layer's routed experts, its router, and its gate as fp32 [experts, hidden].

    `source` is a folder or a hub id. Only this rank's share is read, as `Weights.shard` cuts it.
    Float weights are quantised to `format`. Quantised ones are never requantised.
    With `mtp`, `layer` counts the layers for multi-token prediction that have experts, from 0.
    """
    layer = checks.integer("layer", layer, least=0)
    ranks, device = Ranks(tp_rank, tp_size, ep_rank, ep_size), _device(device)
    asked = None if format is None else formats.named(format)
    folder = files.locate(source, revision)
    model = in_folder(folder)
    described = model.described
    sizes = described.num_experts, described.hidden_size, described.intermediate_size
    count, hidden, inner = sizes

    with contextlib.closing(Tensors(folder)) as tensors, torch.no_grad():
        if checks.flag("mtp", mtp):
            found = names.find_mtp(tensors, layer, model.depth)
        else:
            found = names.find(tensors, layer, described.moe_layers)
        block = names.Block(tensors, found, sizes, model.family)
        # Other ranks' shards may not be here, so one of this rank's experts tells the dtype.
        first = block.first_values(ranks.experts(count).start)
        quantized = tensors.dtype(first) not in matrix.FLOATS
        scheme = (
            _stored(model, asked, tensors, block, first) if quantized else _target(model, asked)
        )
        held = scheme.format
        if held.weight_scale.columns and hidden % held.unit:
            raise InputError(
                f"{folder.name}: hidden_size is {hidden}; the {held.name} format needs a "
                f'multiple of {held.unit}. Float weights can take format="per-channel".'
            )
        share = ranks.share(held, count, inner)
        values = len(share.experts) * 3 * share.width * hidden
        tensors.budget = values // held.values_per_byte // 4

        gate = Gate(tensors, block, model, device)
        router = gate.router(is_hashed=not mtp and layer in described.hash_layers)
        gate_matrix, factors = gate.matrix(), gate.expert_factors()
        weights = experts.assemble(block, model, share, scheme, quantized, device)
        if factors is not None:
            weights = experts.with_factors(weights, factors, tensors.origin)
        return weights, router, gate_matrix


def _device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:  # A CPU build of torch asserts.
        raise InputError(f"device is {device!r}, which torch cannot use here: {error}") from error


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
    if scheme.static and not block.has_any(matrix.INPUT_SCALE):
        warn_once(
            f"{tensors.origin}: the config announces calibrated input scales, and these experts "
            "have none. They are loaded as weight-only, which FlashInfer's kernels cannot run."
        )
        return Scheme(scheme.format)
    return scheme


def _target(model: Model, asked: Format | None) -> Scheme:
    """A quantised checkpoint, too, may keep some of its layers in float."""
    if asked is not None and asked.needs_calibration:
        raise InputError(
            f"format is {asked.name!r}, which needs calibrating, and these weights are floats. "
            "Choose an FP8 format, or use "
            f"{KINDS[asked].__name__}.quantize(gate_up, down, sample=x)."
        )
    # What the publisher kept out of four bits is not brought down to them unasked.
    like_the_rest = (each.format for each in model.schemes if each.format.values_per_byte == 1)
    sizes = model.described.hidden_size, model.described.intermediate_size
    return Scheme(asked or next(like_the_rest, default_format(*sizes)))
