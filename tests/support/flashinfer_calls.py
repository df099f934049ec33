"""Calls in FlashInfer's own terms, for the drop-in functions and for FlashInfer itself."""

import inspect
from dataclasses import dataclass, replace

import torch

from fi_compat import fused_moe
from tests.support import microscales, oracle, problems
from tests.support.oracle import FP8


def shuffled(weights, group):
    experts, rows, depth = weights.shape
    return weights.view(experts, rows // group, 8, group // 8, depth).transpose(2, 3).flatten(1, 3)


def laid_out(weights, layout):
    data = weights.view(torch.uint8)
    data = shuffled(data, 16) if "shuffled" in layout else data
    data = data.unflatten(2, (-1, 128)).transpose(1, 2) if "blocked" in layout else data
    return data.contiguous().view(FP8)


def interleaved(gate_up, gated=True):
    """Alternate up and gate rows, and shuffle them, as the kernels with a fused activation want."""
    data = gate_up.view(torch.uint8) if gate_up.itemsize == 1 else gate_up
    return shuffled(torch.stack(data.chunk(1 + gated, 1)[::-1], 2).flatten(1, 2), 32)


def swizzled(scales):
    places = microscales.swizzled_places(*scales.shape[1:]).flatten().argsort()
    return scales.flatten(1)[:, places.to(scales.device)].view(scales.shape).view(FP8)


def packed(ids, weights):
    return ids.int() << 16 | weights.bfloat16().view(torch.int16).int() & 0xFFFF


@dataclass
class Call:
    name: str
    arguments: dict
    stored: problems.Experts
    values: torch.Tensor
    """What the quantised input stands for."""
    weights: torch.Tensor
    ids: torch.Tensor
    on_input: bool
    rounds: bool = True
    """NVFP4's intermediate values are rounded, as in FlashInfer and unlike in the reference."""

    @property
    def expected(self):
        offset = self.arguments["local_expert_offset"]
        dense = self.stored.dense

        def rounding(values, expert):
            return self.stored.rounding(values, expert) if self.rounds or expert is None else values

        choice = self.ids, self.weights
        return oracle.experts(
            self.values,
            *dense,
            *choice,
            offset,
            self.on_input,
            rounding,
            self.stored.activation,
            self.stored.biases,
        )

    def through_drop_in(self, **changes):
        return getattr(fused_moe, self.name)(**{**self.arguments, **changes})

    def compiled(self, module=fused_moe):
        torch._dynamo.reset()
        function = getattr(module, self.name)
        whole = torch.compile(lambda given: function(**given), fullgraph=True, backend="aot_eager")
        return whole(self.arguments)

    @property
    def stable(self):
        """The arguments that never moved, in their order."""
        parameters = inspect.signature(getattr(fused_moe, self.name)).parameters.values()
        return [self.arguments[p.name] for p in parameters if p.default is p.empty]

    def positionally(self, *tail, **keywords):
        return getattr(fused_moe, self.name)(*self.stable, *tail, **keywords)


def _block(case, stored, x_scale, layout):
    gate_up, gate_up_scale, down, down_scale = stored.tensors
    arguments = {
        "hidden_states_scale": x_scale.T.contiguous(),
        "gemm1_weights": laid_out(gate_up.view(torch.uint8).roll(case.inner, 1), layout),
        "gemm1_weights_scale": gate_up_scale.roll(case.inner // 128, 1),
        "gemm2_weights": laid_out(down, layout),
        "gemm2_weights_scale": down_scale,
        "use_shuffled_weight": "shuffled" in layout,
        "weight_layout": 2 if "blocked" in layout else 0,
    }
    return "trtllm_fp8_block_scale", arguments, ()


def _microscaled(case, stored, x_scale, layout):
    gate_up, gate_up_scale, down, down_scale = stored.tensors[:4]
    arguments = {
        "hidden_states_scale": x_scale,
        "gemm1_weights": interleaved(gate_up, case.activation.gated).view(gate_up.dtype),
        "gemm1_weights_scale": swizzled(interleaved(gate_up_scale, case.activation.gated)),
        "gemm2_weights": shuffled(down.view(torch.uint8), 32).view(down.dtype),
        "gemm2_weights_scale": swizzled(shuffled(down_scale.view(torch.uint8), 32)),
    }
    scales = [name for name, each in arguments.items() if "scale" in name and each is not None]
    as_type = torch.uint8 if case.format == "mxfp8" else FP8
    arguments |= {name: arguments[name].view(as_type) for name in scales}
    if case.format == "mxfp8":
        arguments["fp8_quantization_type"] = fused_moe.Fp8QuantizationType.MxFp8
        return "trtllm_fp8_block_scale", arguments | {"use_shuffled_weight": True}, ()
    arguments |= dict.fromkeys(
        ("gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias")
    )
    factors, units = [None] * 3, ()
    if case.format == "nvfp4":
        factors, units = _factors(stored, *stored.tensors[4:], stored.static["input_scale"])
    names = "output1_scale_scalar", "output1_scale_gate_scalar", "output2_scale_scalar"
    return "trtllm_fp4_block_scale", arguments | dict(zip(names, factors, strict=True)), units


def _factors(stored, first, second, input_scale):
    """FlashInfer's three scalars, and what a unit of the gate, up and down sums is worth."""
    inner_scale = stored.static["down_input_scale"]
    gate, up, down = first[:, 0] * input_scale, first[:, -1] * input_scale, second * inner_scale
    return ((up if stored.activation.gated else 1) / inner_scale, gate, down), (gate, up, down)


def _per_channel(case, stored, x_scale, layout):
    (gate_up, gate_up_scale, down, down_scale), gated = stored.tensors, case.activation.gated
    # Scalars that are not 1, and that the scales of their rows make up for.
    random = torch.rand(3, len(down), 1, generator=problems.generator(0))
    up, gate, out = 0.5 + random.to(down.device)
    made_up = torch.cat([gate, up], 1) if gated else gate * up.sqrt()
    first = gate_up_scale / made_up.repeat_interleave(case.inner, 1)
    arguments = {
        "hidden_states_scale": x_scale,
        "gemm1_weights": interleaved(gate_up, gated).view(FP8),
        "gemm1_per_channel_weight_scale": interleaved(first[..., None], gated)[..., 0],
        "output1_scale_scalar": up[:, 0],
        "output1_scale_gate_scalar": gate[:, 0],
        "gemm2_weights": shuffled(down.view(torch.uint8), 32).view(FP8),
        "gemm2_per_channel_weight_scale": shuffled((down_scale / out)[..., None], 32)[..., 0],
        "output2_scale_scalar": out[:, 0],
        "use_routing_scales_on_input": case.rule.on_input,
    }
    return "trtllm_fp8_per_channel_scale", arguments, ()


def _per_tensor(case, stored, x_scale, layout):
    gate_up, gate_up_scale, down, down_scale = stored.tensors
    (up, gate, out), units = _factors(stored, gate_up_scale, down_scale, x_scale)
    arguments = {
        "gemm1_weights": interleaved(gate_up, case.activation.gated).view(FP8),
        "output1_scales_scalar": up,
        "output1_scales_gate_scalar": gate,
        "gemm2_weights": shuffled(down.view(torch.uint8), 32).view(FP8),
        "output2_scales_scalar": out,
        "use_routing_scales_on_input": case.rule.on_input,
    }
    return "trtllm_fp8_per_tensor_scale", arguments, units


_SPELLERS = {"block": _block, "per-channel": _per_channel, "static": _per_tensor}
_SPELLERS |= dict.fromkeys(problems.MICROSCALED, _microscaled)


def _terms(stored, *units):
    """FlashInfer takes them in the units of its sums, and a bias in the order of its rows."""
    activation, down = stored.activation, stored.tensors[2]
    ones = torch.ones(len(down), device=down.device)
    gate, up, out = units or (ones, ones, ones)
    terms = {}
    if activation.name != "SwiGLU":
        member = activation.name.capitalize().replace("step", "Step")
        terms["activation_type"] = fused_moe.ActivationType[member].value
    if activation.alpha != 1:
        terms["gemm1_alpha"] = activation.alpha * ones
    if activation.beta:
        terms["gemm1_beta"] = activation.beta / up
    if activation.limit:
        terms["gemm1_clamp_limit"] = activation.limit / gate
    if activation.biased:
        first, second = stored.biases
        by_half = torch.stack([gate, up][: 1 + activation.gated], 1)
        first = first / by_half.repeat_interleave(first.shape[1] // by_half.shape[1], 1)
        terms["gemm1_bias"] = interleaved(first[..., None], activation.gated)[..., 0]
        terms["gemm2_bias"] = shuffled((second / out[:, None])[..., None], 32)[..., 0]
    return terms


def call_for(case, device="cpu", layout="plain", logits=None, bias=None, stored=None, x=None):
    """Spell a case as the newest release takes it. `layout`: plain, or shuffled and/or blocked."""
    rule, (offset, local) = case.rule, case.share or (0, case.experts)
    stored = stored or problems.experts(
        local, case.hidden, case.inner, case.format, device, case.activation
    )
    bias = problems.bias_for(rule, case.experts, device) if bias is None else bias
    if logits is None:
        logits = problems.logits_for(rule, case.tokens, case.experts, bias, device, case.seed)
    weights, ids, _ = oracle.route(rule, logits, bias)
    x = problems.activations(case.tokens, case.hidden, device, case.seed) if x is None else x
    if case.format == "nvfp4":  # The oracle rounds `values` itself.
        values, (x, x_scale) = (
            x,
            microscales.encoded(x.float() / stored.static["input_scale"], "nvfp4"),
        )
    elif "bf16-input" in case.twists:
        values, x_scale = x, None
    else:
        x, x_scale, values = problems.quantized(x, case.format)

    grouped = rule.method == "DeepSeekV3"
    arguments = {
        "routing_bias": bias,
        "hidden_states": x,
        "num_experts": case.experts,
        "top_k": rule.top_k,
        "n_group": rule.groups[0] if grouped else None,
        "topk_group": rule.groups[1] if grouped else None,
        "intermediate_size": case.inner,
        "local_expert_offset": offset,
        "local_num_experts": local,
        "routed_scaling_factor": rule.scale,
        "routing_method_type": fused_moe.RoutingMethodType[rule.method].value,
    }
    name, own, units = _SPELLERS[case.format](case, stored, x_scale, layout)
    arguments |= own | _terms(stored, *units)
    if "pre-routed" in case.twists:
        pair = "pair" in case.twists
        arguments["topk_ids"] = (ids.int(), weights) if pair else packed(ids, weights)
        arguments |= {"routing_bias": None, "routed_scaling_factor": None, "routing_method_type": 1}
        arguments |= {"n_group": None, "topk_group": None}
        name += "_routed"
    else:
        arguments["routing_logits"] = logits.bfloat16() if "bf16-logits" in case.twists else logits
    return Call(f"{name}_moe", arguments, stored, values, weights, ids, rule.on_input)


def without_its_limit(case, device="cpu"):
    """A SwigluStep call that relies on FlashInfer's limit of 7, with input that exceeds it."""
    case = case.but(activation=oracle.Activation("SwiGLUStep", limit=7.0))
    stored = problems.experts(
        case.experts, case.hidden, case.inner, case.format, device, case.activation
    )
    static = {name: scale * 8 for name, scale in stored.static.items()}
    x = problems.activations(case.tokens, case.hidden, device) * 8
    call = call_for(case, device, stored=replace(stored, static=static), x=x)
    arguments = call.arguments | {"gemm1_clamp_limit": None}
    return replace(call, arguments=arguments)


def finalized(rows, weights, index, on_input=False):
    """Finish a do_finalize=False result, as a serving engine does."""
    index = index.view(weights.shape).long()
    parts = rows.float()[index.clamp_min(0)] * (1 if on_input else weights.float()[..., None])
    return torch.where(index[..., None] >= 0, parts, 0).sum(1)
