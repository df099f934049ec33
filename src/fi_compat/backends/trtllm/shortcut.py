"""The straight way to FlashInfer, for input that it can take exactly as it is.

Decoding is bound by host time, so this checks in one flat function what the general path checks
in several layers. It only ever accepts: anything else takes the general path and gets its errors.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from fi_compat import fp8
from fi_compat.backends.pack import Pack
from fi_compat.backends.staging import logits_dtype
from fi_compat.backends.trtllm.caller import Caller
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.versions.route import Route

_FP8, _FP32 = fp8.DTYPE, torch.float32


def applies(spec: LayerSpec, route: Route) -> bool:
    plain = route.kind == "native" and route.direct and route.logits != "bf16-in-fp32"
    return plain and spec.format == "block" and not spec.options


class Shortcut:
    def __init__(self, spec: LayerSpec, route: Route, call: Caller, device: torch.device) -> None:
        given = (torch.bfloat16, torch.float32)
        self._logits_types = tuple(each for each in given if logits_dtype(route, each) == each)
        self._sizes = spec.hidden, spec.hidden // BLOCK, spec.num_experts, route.max_tokens
        self._local_experts, self._device = spec.local_experts, device
        self._call = call.__call__  # A bound method is entered without a trip through C.

    def run(
        self,
        pack: Pack,
        x: Tensor,
        x_scale: Tensor,
        logits: Tensor,
        out: Tensor | None,
        hints: Mapping[str, object] | None,
    ) -> Tensor | None:
        """Return None, having done nothing, if the input is not ready."""
        hidden, blocks, experts, most = self._sizes
        device = self._device
        try:
            tokens, width = shape = x.shape
            ready = (
                width == hidden
                and 0 < tokens <= most
                and x.dtype is _FP8
                and x_scale.dtype is _FP32
                and logits.dtype in self._logits_types
                and x_scale.shape == (blocks, tokens)
                and logits.shape == (tokens, experts)
                and x.device == x_scale.device == logits.device == device
                and x.is_contiguous()
                and x_scale.is_contiguous()
                and logits.is_contiguous()
                and not (x.data_ptr() | logits.data_ptr()) % 16
                and not (logits.requires_grad or x_scale.requires_grad or x.requires_grad)
            ) and (
                out is None
                or (
                    (out.shape, out.dtype, out.device) == (shape, torch.bfloat16, device)
                    and out.is_contiguous()
                    and not (out.data_ptr() % 16 or out.requires_grad)
                )
            )
        except (AttributeError, ValueError):  # Not tensors, or not two-dimensional.
            return None
        if not ready:
            return None
        result = self._call(pack, self._local_experts, x, x_scale, logits, out, hints)
        return result if out is None and type(result) is Tensor else delivered(result, out)


def delivered(result: Tensor | Sequence[Tensor], out: Tensor | None) -> Tensor:
    """Take FlashInfer's tensor, or the list announced for 0.8.0, and see that `out` is filled."""
    if not isinstance(result, Tensor):
        result = result[0]
    if out is None:
        return result
    return out if result is out or result.data_ptr() == out.data_ptr() else out.copy_(result)
