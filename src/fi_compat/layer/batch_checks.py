"""The one check of a batch. `fp8_moe` and the drop-in functions each get it in their own words."""

from typing import Any

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.numerics import codecs, fp8
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors
from fi_compat.versions.trtllm import kernels

_BF16 = (torch.bfloat16,)


def input_types(kernel: kernels.Kernel) -> tuple[torch.dtype, ...]:
    """Of a drop-in call's `hidden_states`."""
    return _BF16 if kernel.float_input else (codecs.value_type(kernel.format.input),)


class BatchChecker:
    """Knows what one layer's caller may pass, and what it calls each argument."""

    def __init__(self, spec: LayerSpec, device: torch.device) -> None:
        self._spec, self._device, format = spec, device, spec.format.input
        self._x, self._logits, self._out = "x", "router_logits", "out"
        self._scale, self._weights = "x_scale", "topk_weights"
        self._x_types: tuple[torch.dtype, ...] = (*checks.HALVES, fp8.DTYPE)
        self._id_types: tuple[torch.dtype, ...] = checks.INTEGERS
        self._scale_types = codecs.accepted_scale_types(format)
        self._width, self._choices = spec.hidden, 0  # Any number of choices.
        self._takes_choice = self._knows_out = True
        self._knows_scale = self._scale_by_block = self._scale_may_be_flat = False
        if spec.drop_in:
            kernel = kernels.for_layer(spec)
            self._x, self._logits, self._out = "hidden_states", "routing_logits", "output"
            self._scale, self._weights = "hidden_states_scale", "topk_ids[1]"
            self._x_types, self._id_types = input_types(kernel), (torch.int16, *checks.INTEGERS)
            self._scale_types = checks.FP8 if kernel.takes_fp4 else self._scale_types
            self._width, self._choices = spec.hidden // format.values_per_byte, spec.routing.top_k
            self._takes_choice = spec.routing.score == "custom"
            # What an option reshapes, FlashInfer checks.
            self._knows_out = kernels.has_known_output(spec) and "do_finalize" not in spec.options
            has_none = kernel.float_input or kernel.static_input
            self._knows_scale = not (has_none or "fp8_quantization_type" in spec.options)
            self._scale_by_block, self._scale_may_be_flat = kernel.block_scaled, kernel.takes_fp4

    def checked(
        self,
        tensors: ExpertTensors,
        out: Tensor | None,
        x: Tensor,
        x_scale: Tensor | None,
        logits: Tensor | None,
        ids: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Batch:
        """Return the arguments as a batch, which keeps the leading dimensions of `x`."""
        spec, device = self._spec, self._device
        shape = checks.tensor(self._x, x, self._x_types, None, "", device).shape
        tokens: tuple[int, ...] = (shape[0],) if len(shape) == 2 else shape[:-1]
        if not shape or shape[-1] != self._width or (spec.drop_in and len(shape) != 2):
            rows = "tokens" if spec.drop_in else "..."
            raise checks.wrong_shape(self._x, x, f"[{rows}, {self._width}], to suit the weights")
        if self._knows_scale:
            x_scale = self._turned(tokens, x_scale)
        elif not spec.drop_in and (x_scale is not None or x.dtype == fp8.DTYPE):
            x_scale = self._optional_scale(tensors, tokens, x, x_scale)
        if out is not None and self._knows_out:
            types = _BF16 if spec.drop_in else checks.HALVES if x.itemsize == 1 else (x.dtype,)
            wanted = (*tokens, spec.hidden)
            checks.tensor(self._out, out, types, wanted, "a row for each token", device)
        if out is not None and isinstance(out, Tensor):
            checks.writable(self._out, out)

        if logits is None and self._takes_choice:
            if (ids is None or weights is None) and not spec.drop_in:
                only = "only topk_ids" if weights is None else "only topk_weights"
                raise InputError(
                    f"Got {'no routing' if ids is weights else only}; expected router_logits, or "
                    "both topk_ids and topk_weights."
                )
            self.check_choice(tokens, self._choices, "topk_ids", ids, self._weights, weights)
        elif ids is not None or weights is not None:
            raise InputError(
                "Got router_logits and topk_ids or topk_weights; expected only one kind."
            )
        else:
            wanted, meaning = (*tokens, spec.num_experts), "one per token and expert of all ranks"
            checks.tensor(self._logits, logits, checks.FLOATS, wanted, meaning, device)
        return Batch(x, x_scale, logits, ids, weights)

    def check_choice(
        self, tokens: tuple[int, ...], top_k: int, ids_name: str, ids: Any, name: str, weights: Any
    ) -> None:
        """A `top_k` of 0 allows any number of choices."""
        shape = checks.tensor(ids_name, ids, self._id_types, None, "", self._device).shape
        if not shape or shape != (*tokens, top_k or shape[-1]):
            wanted = ", ".join(map(str, (*tokens, top_k or "choices")))
            raise checks.wrong_shape(ids_name, ids, f"[{wanted}], a row for each token")
        meaning = "a weight for each of topk_ids"
        checks.tensor(name, weights, checks.FLOATS, shape, meaning, self._device)

    def _optional_scale(
        self, tensors: ExpertTensors, tokens: tuple[int, ...], x: Tensor, x_scale: Tensor | None
    ) -> Tensor:
        """`fp8_moe` takes input that is FP8 already, for most layers."""
        spec, format = self._spec, self._spec.format.input
        if format.element != "e4m3":
            raise InputError(
                f"x is {x.dtype}{'' if x_scale is None else ' with x_scale'}; {format.title} "
                "weights expect x in bf16 or fp16, and no x_scale. "
                "fi_compat.fused_moe.trtllm_fp4_block_scale_moe takes input that is already FP4."
            )
        if x.dtype != fp8.DTYPE:
            raise InputError(f"x_scale is given, but x is {x.dtype}; expected x in {fp8.DTYPE}.")
        if spec.routing.weight_on_input and format.is_microscaled:
            raise InputError(
                f"x is {fp8.DTYPE}, but this router weights the input, which {format.title}'s "
                "coarse scales cannot do without rounding it again; expected x in bf16 or fp16."
            )
        if x_scale is None:
            if (static := tensors.first.input_scale) is None:
                raise InputError(f"x is {fp8.DTYPE}; expected x_scale too, or x in bf16 or fp16.")
            return static
        if not format.input_scale.is_whole:
            return self._turned(tokens, x_scale)
        if checks.tensor("x_scale", x_scale, self._scale_types, device=self._device).numel() != 1:
            raise checks.wrong_shape("x_scale", x_scale, "a single value, for per-tensor weights")
        return x_scale.reshape(1, 1)

    def _turned(self, tokens: tuple[int, ...], given: object) -> Tensor:
        """Check the input's scales, and return them as [scales per token, tokens]."""
        name, types, device = self._scale, self._scale_types, self._device
        format = self._spec.format.input
        columns, in_bytes = format.input_scale.columns, format.scale_type != "float32"
        width, meaning = self._spec.hidden // columns if columns else 1, "one scale per token"
        if self._scale_by_block:
            wanted = (width, *tokens)
            return checks.tensor(name, given, types, wanted, "[hidden / 128, tokens]", device)
        if self._scale_may_be_flat:
            flat = checks.dense(name, given)
            given = flat.reshape(*tokens, width) if flat.shape == (tokens[0] * width,) else flat
        if columns:  # No number goes into this text: torch.compile may hold it as a symbol.
            meaning += " and block of its values, not swizzled"
            meaning += " (pass FlashInfer's layout as x_scale.T)" * (not in_bytes)
        scale = checks.tensor(name, given, types, (*tokens, width), meaning, device)
        if in_bytes and scale.dtype != torch.uint8:
            scale = scale.view(torch.uint8)
        return (scale if len(tokens) == 1 else scale.reshape(-1, width)).t()
