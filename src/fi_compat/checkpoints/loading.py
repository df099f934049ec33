"""`load_layer`: from a folder or a hub id to what `prepare` takes."""

import contextlib
import os

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.checkpoints import experts, names, outline
from fi_compat.checkpoints.gate import Gate
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError, warn_once
from fi_compat.models import files
from fi_compat.models.description import in_folder
from fi_compat.numerics.precision import without_autocast
from fi_compat.routers import Router
from fi_compat.spec import formats
from fi_compat.spec.formats import FormatName
from fi_compat.spec.sharding import Ranks
from fi_compat.weights import Weights


@without_autocast()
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
    model = in_folder(folder, checks.flag("mtp", mtp))
    described = model.described
    count, hidden, inner = described.num_experts, described.hidden_size, described.intermediate_size

    with contextlib.closing(Tensors(folder)) as tensors, torch.no_grad():
        if mtp:
            found = names.find_mtp(tensors, layer, model.depth)
            layer = names.mtp_number(found, model.depth)
        else:
            found = names.find(tensors, layer, described.moe_layers)
        is_hashed = not mtp and layer in described.hash_layers
        block, gate_names, scheme, quantized, warnings = outline.read(
            tensors, model, found, is_hashed, ranks.experts(count).start, asked
        )
        for warning in warnings:
            warn_once(warning)
        held = scheme.format
        share = ranks.share(held, count, inner)
        values = len(share.experts) * 3 * share.width * hidden
        tensors.budget = values // held.values_per_byte // 4

        gate = Gate(tensors, gate_names, model, device)
        router = gate.router()
        gate_matrix, factors = gate.matrix(), gate.expert_factors()
        activation = model.activations.of(layer)
        weights = experts.assemble(block, model, activation, share, scheme, quantized, device)
        if factors is not None:
            weights = experts.with_factors(weights, factors, tensors.origin)
        return weights, router, gate_matrix


def _device(device: torch.device | str | int) -> torch.device:
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, TypeError, AssertionError) as error:  # A CPU build of torch asserts.
        raise InputError(f"device is {device!r}, which torch cannot use here: {error}") from error
