"""Makes a call with FlashInfer's own function, with a remedy for each defect that it can meet."""

import logging
import os
import shutil
from pathlib import Path

import torch
from torch import Tensor

from fi_compat import checks, features, ledger
from fi_compat.errors import (
    KnownDefectError,
    MisreadInputError,
    UnsupportedError,
    log_once,
    warn_once,
)
from fi_compat.fused_moe import duplicates
from fi_compat.fused_moe.arguments import Arguments
from fi_compat.fused_moe.cutlass import keywords
from fi_compat.fused_moe.cutlass.describe import BIASES, SWIGLU_TERMS, WEIGHTS, Description
from fi_compat.layer.executor import is_writable
from fi_compat.tensors import Batch, is_plain, present
from fi_compat.versions import library
from fi_compat.versions.cutlass import defects
from fi_compat.versions.cutlass.call import FUNCTION
from fi_compat.versions.cutlass.defects import Remedy

_LEAST_BLOCK_SCALE = 1e-10
_BY_POINTER = "input", "input_sf", "token_selected_experts", "token_final_scales", *BIASES
_FOLDED_SCALES_NDIM = 5

_log = logging.getLogger(__name__)


class PassingOn:
    """For one layer."""

    def __init__(self, description: Description, given: Arguments, why: str) -> None:
        call = description.call
        build, kind = call.features, call.kind
        if FUNCTION not in build.parameters:
            state = "lacks it" if build.status == "ok" else f"is {build.status}"
            raise UnsupportedError(
                f"This call needs FlashInfer's own {FUNCTION}, since {why}. But FlashInfer {state}."
            )
        met = defects.affecting(call)
        self._description, self._remedies = description, {each.remedy for each in met}
        for each in met:
            problem = (
                f"FlashInfer {build.version} has {each.id}: for {each.trigger}, {each.symptom}"
            )
            if each.remedy is Remedy.REFUSE:
                raise KnownDefectError(
                    f"{problem}. Install FlashInfer {each.first_good} or later, or have the engine "
                    "take another kernel, such as Marlin."
                )
            if each.remedy is Remedy.CHECK_RESIDUALS and _has_residuals_by_expert(given):
                raise KnownDefectError(f"{problem}. Install FlashInfer {each.first_good} or later.")
            if each.remedy is Remedy.UPGRADE:
                warn_once(f"{problem}. It is mended in {each.first_good}.")
        if kind.gemm == "mixed input" and call.is_on_hopper:
            _check_packing(given, is_folded=Remedy.CHECK_LAYOUT in self._remedies)
        if Remedy.CACHE_BY_RANK in self._remedies and _has_nvcc():
            folder = Path("~/.tensorrt_llm", f"rank-{given['tp_rank']}-{given['ep_rank']}")
            os.environ.setdefault("TRTLLM_DG_CACHE_DIR", str(folder.expanduser()))
        self._function = library.function(FUNCTION)
        layer = f"{kind.title}, {len(given[WEIGHTS[1]]) * call.ep_size} experts, top-{call.top_k}"
        ledger.plans[layer] = "FlashInfer's CUTLASS MoE"
        log_once(
            _log,
            f"{FUNCTION} ({layer}) goes to FlashInfer {build.version} with no self-check, since "
            f"{why}; remedies for: {', '.join(each.id for each in met)}",
        )

    def __call__(self, given: Arguments, batch: Batch, output: Tensor) -> None:
        description, remedies = self._description, self._remedies
        spelled = keywords.in_this_build(description, given)
        x, ids, weights = batch.x, present(batch.ids), present(batch.weights).float()
        if ids.dtype != torch.int32:  # A wider id must not wrap around to an expert's.
            ids = ids.clamp(-1, checks.LARGEST_INTEGER).int()
        if Remedy.MERGE_DUPLICATES in remedies:
            ids, weights = duplicates.merged_quickly(ids.contiguous(), weights.contiguous())
        in_place = is_writable(output, batch) and Remedy.SPARE_TOKEN not in remedies
        if Remedy.SPARE_TOKEN in remedies:
            first_local = given["ep_rank"] * len(given[WEIGHTS[1]])
            x, ids, weights = _with_spare_token(x, ids, weights, first_local)
            spelled.pop("workspace_buffer", None)  # It may have no room for that token.
        target = output if in_place else output.new_zeros((len(x), output.shape[1]))
        spelled |= {"input": x, "token_selected_experts": ids, "token_final_scales": weights}
        spelled |= dict.fromkeys(set(SWIGLU_TERMS).difference(description.terms))
        spelled |= {"output": target, "quant_scales": self._scales(given["quant_scales"])}
        for name in BIASES:
            if spelled[name] is not None:
                spelled[name] = spelled[name].to(output.dtype)
        for name in (*_BY_POINTER, *SWIGLU_TERMS):
            if (each := spelled[name]) is not None and not is_plain(each):
                spelled[name] = each.clone(memory_format=torch.contiguous_format)
        if Remedy.NO_PDL in remedies:
            spelled["enable_pdl"] = False
        try:
            self._function(**spelled)
        except RuntimeError as error:
            if Remedy.NAME_NVCC in remedies and not _has_nvcc():
                raise UnsupportedError(
                    "FlashInfer's block FP8 kernel is compiled inside the call, and nvcc is not "
                    f"found. Put it on PATH, or set CUDA_HOME. FlashInfer said: {error}"
                ) from error
            raise
        if not in_place:
            output.detach().copy_(target[: len(output)])

    def _scales(self, given: list[Tensor] | None) -> list[Tensor] | None:
        if not given:
            return given
        scales = [each.contiguous() for each in given]
        if Remedy.RAISE_SCALES in self._remedies:
            scales[0] = scales[0].clamp_min(_LEAST_BLOCK_SCALE)
        if self._description.call.kind.has_static_scales:
            scales[1], scales[3] = scales[1].squeeze(), scales[3].squeeze()
        return scales


def _with_spare_token(
    x: Tensor, ids: Tensor, weights: Tensor, expert: int
) -> tuple[Tensor, Tensor, Tensor]:
    x, weights = (torch.nn.functional.pad(each, (0, 0, 0, 1)) for each in (x, weights))
    ids = torch.nn.functional.pad(ids, (0, 0, 0, 1), value=-1)
    ids[-1, 0].fill_(expert)
    return x, ids, weights


def _check_packing(given: Arguments, is_folded: bool) -> None:
    """MXFP4's scales have five dimensions where they are folded, and had three before that."""
    scales, version = given["quant_scales"], features.probe().version
    if not scales or len(scales) != 2:  # INT4 and FP8 input have other lists.
        return
    if scales[0].ndim == (3 if is_folded else _FOLDED_SCALES_NDIM):
        raise MisreadInputError(
            f"quant_scales[0] has shape {list(scales[0].shape)}, which is how another release than "
            f"FlashInfer {version} packs MXFP4 for Hopper. Pack the weights and scales for this "
            "build: from 0.6.10 on, with its interleave_moe_*_for_sm90_mixed_gemm functions."
        )


def _has_residuals_by_expert(given: Arguments) -> bool:
    """Scales by routed row cannot be told from them where there are as many rows as experts."""
    residuals = (given["quant_scales"] or ())[1::3] if given["use_wfp4afp8_humming"] else ()
    return any(each.numel() == len(given[WEIGHTS[1]]) for each in residuals)


def _has_nvcc() -> bool:
    """Where FlashInfer's block GEMM looks for it."""
    home = os.environ.get("CUDA_HOME")
    usual = str(Path(home, "bin", "nvcc")) if home else "nvcc"
    return shutil.which(os.environ.get("TRTLLM_DG_NVCC_COMPILER") or usual) is not None
