"""Calls the drop-in functions as an engine does: on repacked weights, with quantised input."""

import dataclasses
import operator
from typing import Any

import torch
from torch import Tensor

from fi_compat import fused_moe
from fi_compat.backends.base import Extra
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.trtllm import packing
from fi_compat.cli import drop_in
from fi_compat.numerics import codecs, fp8
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import SwiGLU
from fi_compat.tensors import Batch, ExpertTensors, present
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.call_setup import CallSetup


class EngineCall:
    def __init__(self, spec: LayerSpec, stored: ExpertTensors, longest_batch: int) -> None:
        layer = drop_in.layer_of(spec)
        assert layer is not None
        self._spec, self._layer, self._kernel = spec, layer, kernels.for_layer(layer)
        # Packing reads only the kernel and the padding.
        setup = CallSetup("native", self._kernel, "", 0, 0, 0, 0, 0, padded_hidden=layer.hidden)
        loaded = packing.repack(stored, spec, setup, layer.intermediate)
        bias = None if stored.router_bias is None else stored.router_bias.clone()
        self.tensors = loaded._replace(router_bias=bias)
        self._fixed = self._of_the_weights() | {
            "num_experts": layer.num_experts,
            "top_k": layer.routing.top_k,
            "intermediate_size": layer.intermediate,
            "local_expert_offset": layer.expert_offset,
            "local_num_experts": layer.local_experts,
            "tune_max_num_tokens": longest_batch,
        }

    def __call__(self, batch: Batch) -> Tensor:
        routing = self._of_the_routing(batch)
        function = getattr(fused_moe, self._kernel.function(pre_routed="topk_ids" in routing))
        result = function(**self._fixed, **routing, **self._of_the_input(batch.x))
        output: Tensor = result[0] if isinstance(result, list) else result
        return output[:, : self._spec.hidden]

    def _of_the_weights(self) -> dict[str, Any]:
        kernel, layer = self._kernel, self._layer
        places = {"gemm1_weights": "first.values", "gemm2_weights": "second.values"}
        places |= {**kernel.scales, **dict(kernels.TERMS[name] for name in layer.terms)}
        found = {name: operator.attrgetter(at)(self.tensors) for name, at in places.items()}
        if kernel.takes_fp4:
            found = dict.fromkeys((*kernels.FP4_EXTRAS, *kernel.optional_scales)) | found
            for name in ("gemm1_weights_scale", "gemm2_weights_scale"):
                found[name] = found[name].view(fp8.DTYPE)
        if "weight_layout" in kernel.own:
            layouts = fused_moe.WeightLayout
            found["use_shuffled_weight"] = bool(kernel.layout.shuffle)
            found["weight_layout"] = (
                layouts.BlockMajorK if kernel.layout.blocked else layouts.MajorK
            )
        if member := kernel.members.get("fp8_quantization_type"):
            found["fp8_quantization_type"] = fused_moe.Fp8QuantizationType[member[1]]
        if "use_routing_scales_on_input" in kernel.own:
            found["use_routing_scales_on_input"] = layer.routing.weight_on_input
        if layer.activation is not SwiGLU:
            name = kernels.ACTIVATION_TYPES[layer.activation]
            found["activation_type"] = fused_moe.ActivationType[name]
        return found

    def _of_the_routing(self, batch: Batch) -> dict[str, Any]:
        routing, bias = self._spec.routing, self.tensors.router_bias
        method = drop_in.method_of(routing)
        if batch.logits is None or method is None:
            weights, ids = batch.choice(self._spec, bias)
            packed = ids.int() << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF
            unused = "routing_bias", "n_group", "topk_group", "routed_scaling_factor"
            return {"topk_ids": packed, **dict.fromkeys(unused)}
        return {
            "routing_logits": batch.logits,
            "routing_bias": bias,
            "n_group": routing.n_group if routing.grouped else None,
            "topk_group": routing.topk_group if routing.grouped else None,
            "routed_scaling_factor": routing.scale,
            "routing_method_type": fused_moe.RoutingMethodType[method],
        }

    def _of_the_input(self, x: Tensor) -> dict[str, Tensor]:
        kernel, format = self._kernel, self._spec.format.input
        x = torch.nn.functional.pad(x.float(), (0, self._layer.hidden - x.shape[1])).contiguous()
        step = self.tensors.first.input_scale
        if kernel.static_input:
            return {"hidden_states": fp8.cast(x / present(step))}
        x, scale = codecs.quantize(format, format.input_scale, x, 1.0 if step is None else step)
        scale = scale.view(fp8.DTYPE) if kernel.takes_fp4 else scale
        scale = scale.T if kernel.block_scaled else scale
        return {"hidden_states": x, "hidden_states_scale": scale.contiguous()}


@dataclasses.dataclass(frozen=True)
class OnRoundedInput(ReferenceRunner):
    """The reference for a caller that rounds its input under the calibrated scale beforehand."""

    def __call__(
        self, tensors: ExpertTensors, batch: Batch, out: Tensor | None, extra: Extra = None
    ) -> Tensor:
        x = codecs.rounded(self.spec.format, batch.x.float(), present(tensors.first.input_scale))
        return super().__call__(tensors, batch._replace(x=x), out)
