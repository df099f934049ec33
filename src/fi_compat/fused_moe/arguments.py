"""Gathers a drop-in call's loose arguments into the records that backends take, without copies."""

from typing import Any

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.backends.pack import Pack
from fi_compat.errors import InputError, MisreadInputError

Arguments = dict[str, Any]


def pack_of(
    w1: Tensor,
    s1: Tensor,
    w2: Tensor,
    s2: Tensor,
    bias: Tensor | None,
    s1_gate: Tensor | None = None,
) -> Pack:
    try:
        if not (w1.is_contiguous() and w2.is_contiguous()):
            raise MisreadInputError(
                "gemm1_weights and gemm2_weights must be contiguous, since FlashInfer ignores "
                "strides. Call .contiguous() on them once, at load."
            )
        if bias is not None:
            bias = bias.float() if bias.dtype == torch.float16 else bias.contiguous()
        gate = None if s1_gate is None else s1_gate.contiguous()
        if not (s1.is_contiguous() and s2.is_contiguous()):  # Asking takes less host time.
            s1, s2 = s1.contiguous(), s2.contiguous()
        return Pack(w1, s1, w2, s2, bias, gate)
    except AttributeError as error:
        raise InputError(
            f"Weights, their scales and routing_bias must be tensors: {error}."
        ) from None


def with_scalars(pack: Pack, given: Arguments) -> Pack:
    """Add the three factors per expert that the per-channel and FP4 functions take."""
    names = "output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"
    up, gate, down = (
        checks.tensor(name, given[name], (torch.float32,)).contiguous() for name in names
    )
    return pack._replace(g1=up, g1_gate=gate, g2=down)


def unpack_choice(topk_ids: object) -> tuple[Tensor, Tensor]:
    """Split either pre-routed form into ids and weights, without a copy."""
    if isinstance(topk_ids, tuple | list) and len(topk_ids) == 2:
        return topk_ids[0], topk_ids[1]
    packed = checks.tensor("topk_ids", topk_ids, (torch.int32,)).contiguous()
    return packed.view(torch.int16)[..., 1::2], packed.view(torch.bfloat16)[..., ::2]


def hints_of(
    enable_pdl: bool | None, tune_tokens: int, workspace: Tensor | None, tile: int | None
) -> Arguments:
    """Collect the arguments that affect only speed. A build that lacks one has no use for it."""
    hints: Arguments = {}
    if enable_pdl is not None:
        hints["enable_pdl"] = enable_pdl
    if tune_tokens != 8192:  # The default of every release.
        hints["tune_max_num_tokens"] = tune_tokens
    if workspace is not None:
        hints["workspace_buffer"] = workspace
    if tile is not None:
        # 0.4.1's own helper can suggest 128, for which that release has no kernel.
        hints["tile_tokens_dim"] = min(max(checks.integer("tile_tokens_dim", tile, least=1), 8), 64)
    return hints
