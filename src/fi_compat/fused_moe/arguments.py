"""Gathers a drop-in call's loose arguments into the records that backends take, without copies."""

from typing import Any

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError, MisreadInputError
from fi_compat.tensors import ExpertTensors, Projection
from fi_compat.versions.trtllm.kernels import Kernel

Arguments = dict[str, Any]
Inputs = tuple[Tensor, Tensor | None, Tensor] | tuple[Tensor, Tensor | None, None, Tensor, Tensor]
"""The fields of a `Batch`, as the caller gave them. A call from logits has only the first three."""
Given = tuple[ExpertTensors, object]
"""A call's tensors, and their outline: what must be the same for a check of them to stand."""
OMITTED = object()
"""The default of `nvfp4_4over6`, for which None has a meaning of its own."""

# Builds a NamedTuple from all its fields in a third of the time that its constructor takes.
_new = tuple.__new__
_USUAL_TUNING = 8192  # The default of every release.
_NO_TERMS = (None,) * (len(Projection._fields) - Projection._fields.index("bias"))


def with_tile_scales(w1: Tensor, s1: Tensor, w2: Tensor, s2: Tensor, bias: Tensor | None) -> Given:
    try:
        if not (w1.is_contiguous() and w2.is_contiguous()):
            raise _strided(w1, w2)
        if not (s1.is_contiguous() and s2.is_contiguous()):  # Asking takes less host time.
            s1, s2 = s1.contiguous(), s2.contiguous()
        outline: object = (
            w1.shape, w1.dtype, s1.shape, s1.dtype, s1.device,
            w2.shape, w2.dtype, w2.device, s2.shape, s2.dtype, s2.device,
        )  # fmt: skip
        if bias is not None:
            bias = _bias(bias)
            outline = outline, bias.shape, bias.dtype, bias.device
    except (AttributeError, RuntimeError):
        _check_dense(
            gemm1_weights=w1, gemm1_weights_scale=s1, gemm2_weights=w2, gemm2_weights_scale=s2
        )
        if bias is not None:
            _check_dense(routing_bias=bias)
        raise
    first = _new(Projection, (w1, s1, None, None, None, None, None, *_NO_TERMS))
    second = _new(Projection, (w2, s2, None, None, None, None, None, *_NO_TERMS))
    return _new(ExpertTensors, (first, second, bias, None)), outline


def with_output_scales(kernel: Kernel, given: Arguments) -> Given:
    """For the kernels that take three factors per expert, and perhaps scales by tile.

    The input is then in units of its calibrated scale, so those factors are global scales too.
    """
    w1, w2 = given["gemm1_weights"], given["gemm2_weights"]
    bias = None if "topk_ids" in given else given["routing_bias"]
    scales: dict[str, Tensor] = {}
    try:
        if not (w1.is_contiguous() and w2.is_contiguous()):
            raise _strided(w1, w2)
        outline = [w1.shape, w1.dtype, w2.shape, w2.dtype, w2.device]
        if bias is not None:
            bias = _bias(bias)
            outline += bias.shape, bias.dtype, bias.device
        for name, place in kernel.scales.items():
            scale = given[name]
            scales[place] = scale if scale.is_contiguous() else scale.contiguous()
            outline += scale.shape, scale.dtype, scale.device
    except (AttributeError, RuntimeError):
        _check_dense(gemm1_weights=w1, gemm2_weights=w2, **{n: given[n] for n in kernel.scales})
        if bias is not None:
            _check_dense(routing_bias=bias)
        raise
    up, gate = scales["first.output_scale"], scales["first.gate_output_scale"]
    down = scales["second.output_scale"]
    first = _new(Projection, (w1, scales.get("first.scale"), up, gate, None, up, gate, *_NO_TERMS))
    second = _new(
        Projection, (w2, scales.get("second.scale"), down, None, None, down, None, *_NO_TERMS)
    )
    return _new(ExpertTensors, (first, second, bias, None)), outline


def _bias(bias: Tensor) -> Tensor:
    return bias.float() if bias.dtype == torch.float16 else bias.contiguous()


def _strided(w1: Tensor, w2: Tensor) -> InputError:
    _check_dense(gemm1_weights=w1, gemm2_weights=w2)
    return MisreadInputError(
        "gemm1_weights and gemm2_weights must be contiguous, since FlashInfer ignores strides. "
        "Call .contiguous() on them once, at load."
    )


def _check_dense(**tensors: object) -> None:
    """Find the cause once something has failed, which costs a sound call no time."""
    for name, value in tensors.items():
        checks.dense(name, value)


def settings_of(kernel: Kernel, given: Arguments) -> tuple[object, ...]:
    """The fields of `Settings`, for a kernel that has one layout."""
    return (
        "topk_ids" in given, given["num_experts"], given["top_k"], given["n_group"],
        given["topk_group"], given["intermediate_size"], given["local_expert_offset"],
        given["local_num_experts"], given["routed_scaling_factor"], given["routing_method_type"],
        given.get("norm_topk_prob", True), given.get("use_routing_scales_on_input", False),
        True, 0, kernel,
    )  # fmt: skip


def unpack_choice(topk_ids: object) -> tuple[Tensor, Tensor]:
    """Split either pre-routed form into ids and weights, without a copy."""
    if isinstance(topk_ids, tuple | list) and len(topk_ids) == 2:
        return topk_ids[0], topk_ids[1]
    packed = checks.tensor("topk_ids", topk_ids, (torch.int32,)).contiguous()
    if not packed.ndim:
        raise checks.wrong_shape("topk_ids", packed, "[tokens, top_k]")
    return packed.view(torch.int16)[..., 1::2], packed.view(torch.bfloat16)[..., ::2]


def unwritten_results(output: Tensor, local_experts: int) -> list[Tensor]:
    """What `cutlass_fused_moe` returns after its output, for a mode that no release implements."""
    return [
        output.new_empty((1,), dtype=torch.int32),
        output.new_empty((local_experts, output.shape[0]), dtype=torch.float32),
        output.new_empty((local_experts,), dtype=torch.int32),
    ]


def hints_of(
    enable_pdl: bool | None, tune_tokens: int | None, workspace: Tensor | None, tile: int | None
) -> Arguments:
    """Collect the arguments that affect only speed. A build that lacks one has no use for it."""
    hints: Arguments = {}
    if enable_pdl is not None:
        if not isinstance(enable_pdl, int):
            raise InputError(f"enable_pdl is {enable_pdl!r}; expected True, False or None.")
        hints["enable_pdl"] = enable_pdl
    if type(tune_tokens) is not int or not 0 <= tune_tokens <= checks.LARGEST_INTEGER:
        given = _USUAL_TUNING if tune_tokens is None else tune_tokens
        tune_tokens = checks.integer("tune_max_num_tokens", given, least=0)
    if tune_tokens != _USUAL_TUNING:
        hints["tune_max_num_tokens"] = tune_tokens
    if workspace is not None:
        hints["workspace_buffer"] = checks.dense("workspace_buffer", workspace)
    if tile is not None:
        # 0.4.1's own helper can suggest 128, for which that release has no kernel.
        hints["tile_tokens_dim"] = min(max(checks.integer("tile_tokens_dim", tile, least=1), 8), 64)
    return hints
