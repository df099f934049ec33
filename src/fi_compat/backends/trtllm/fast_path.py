"""Decides whether FlashInfer can take a batch exactly as it is, with nothing staged.

Decoding is bound by host time, so this is one flat test. It only ever accepts: any other input
takes the general path, which stages it or says what is wrong with it. It must
accept nothing that `BatchChecker` refuses.
"""

import torch
from torch import Tensor

from fi_compat.backends.trtllm.staging import logits_dtype
from fi_compat.numerics import fp8
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.tensors import may_overlap
from fi_compat.versions.trtllm.call_setup import CallSetup

_FP8, _FP32, _BF16 = fp8.DTYPE, torch.float32, torch.bfloat16


class FastPath:
    def __init__(self, spec: LayerSpec, setup: CallSetup, device: torch.device) -> None:
        as_given = setup.kind == "native" and setup.direct and setup.logits != "bf16-in-fp32"
        self.is_possible = as_given and not setup.kernel.row_scaled
        given = (_BF16, _FP32) if self.is_possible else ()
        self._logits_types = tuple(each for each in given if logits_dtype(setup, each) == each)
        blocks = spec.hidden // BLOCK if setup.kernel.block_scaled else None
        self._sizes = spec.hidden, blocks, spec.num_experts, setup.min_tokens, setup.max_tokens
        self._device = device
        self._one_of_several = device.type == "cuda" and torch.cuda.device_count() > 1

    def accepts(
        self, x: Tensor, x_scale: Tensor | None, logits: Tensor, out: Tensor | None
    ) -> bool:
        hidden, blocks, experts, least, most = self._sizes
        device = self._device
        try:
            tokens, width = shape = x.shape
            return (
                width == hidden
                and least <= tokens <= most
                and x.dtype is _FP8
                and logits.dtype in self._logits_types
                and logits.shape == (tokens, experts)
                and x.device == logits.device == device
                and x.is_contiguous()
                and logits.is_contiguous()
                and not (x.data_ptr() | logits.data_ptr()) % 16
                and not (logits.requires_grad or x.requires_grad)
                and (
                    not blocks
                    if x_scale is None
                    else x_scale.dtype is _FP32
                    and x_scale.shape == (blocks, tokens)
                    and x_scale.device == device
                    and x_scale.is_contiguous()
                    and not x_scale.requires_grad
                )
                and (
                    out is None
                    or (
                        (out.shape, out.dtype, out.device) == (shape, _BF16, device)
                        and out.is_contiguous()
                        and not (out.data_ptr() % 16 or out.requires_grad)
                        and not (may_overlap(out, x) or may_overlap(out, logits))
                        and not (x_scale is not None and may_overlap(out, x_scale))
                    )
                )
                and (not self._one_of_several or torch.cuda.current_device() == device.index)
            )
        except (AttributeError, ValueError, RuntimeError):  # Not dense, two-dimensional tensors.
            return False
