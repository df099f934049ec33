"""`routing_replay_out` and `do_finalize=False`, for builds and backends that lack them."""

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch


def write_replay(replay: Tensor, ids: Tensor) -> None:
    tokens, top_k = ids.shape
    checks.tensor("routing_replay_out", replay, (torch.int16,), device=ids.device)
    if replay.ndim != 2 or len(replay) < tokens or replay.shape[1] != top_k:
        raise checks.wrong_shape("routing_replay_out", replay, f"at least {tokens} rows of {top_k}")
    checks.writable("routing_replay_out", replay)
    replay.detach()[:tokens] = ids


def row_per_choice(spec: LayerSpec, batch: Batch, ids: Tensor, weights: Tensor) -> Batch:
    """A top-1 batch with weights of 1, whose result is what the second GEMM would have written."""
    applied = weights if spec.routing.weight_on_input else torch.ones_like(weights)
    rows = batch.repeated(spec.routing.top_k, spec.format)
    return rows._replace(ids=ids.reshape(-1, 1), weights=applied.reshape(-1, 1))


def unfinalized(
    spec: LayerSpec, batch: Batch, ids: Tensor, weights: Tensor, rows: Tensor
) -> list[Tensor]:
    """FlashInfer's triple: the rows, their weights, and each choice's row or -1."""
    local = ids.reshape(-1).long() - spec.expert_offset
    index = torch.arange(len(local), dtype=torch.int32, device=ids.device)
    index = index.masked_fill((local < 0) | (local >= spec.local_experts), -1)
    # The caller's own weights come back in their own type, and a router's in bf16.
    return [rows, (weights if batch.logits is None else weights.bfloat16()).contiguous(), index]
