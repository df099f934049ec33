"""Calls to `cutlass_fused_moe`, laid out as FlashInfer documents them, with their right answers."""

from dataclasses import dataclass

import torch

from fi_compat import fused_moe
from tests.support import oracle, problems
from tests.support.oracle import FP8

_MEMBERS = {"SwiGLU": "Swiglu", "SwiGLUStep": "SwigluStep", "GeGLU": "Geglu", "ReLU2": "Relu2"}
_INPUT_SCALE = problems.STATIC_INPUT_SCALE


@dataclass
class CutlassCall:
    arguments: dict
    activation: oracle.Activation

    def through(self, function=fused_moe.cutlass_fused_moe, **changes):
        return function(**self.arguments | changes)[0]

    def expected(self, **changes):
        """From the tensors as they are now, so it follows an update in place."""
        return right_answer(self.arguments | changes, self.activation)

    def check(self, function=fused_moe.cutlass_fused_moe, **changes):
        oracle.assert_right(self.through(function, **changes), self.expected(**changes))


def right_answer(given, activation):
    w1, w2, x = given["fc1_expert_weights"], given["fc2_expert_weights"], given["input"].float()
    scales = [each.float() for each in given["quant_scales"] or ()]
    if len(scales) == 4:  # The first factor holds the input's scale.
        scales = scales[0], scales[1] * scales[2]
    first, second = (
        map(problems.Dequantized, (w1, w2), scales) if scales else (w1.float(), w2.float())
    )
    biases = [given.get(f"fc{number}_expert_biases") for number in (1, 2)]
    biases = () if biases[0] is None else (biases[0], biases[1] * (not given.get("tp_rank")))
    ids, weights = given["token_selected_experts"], given["token_final_scales"]
    weights = torch.ones(ids.shape, device=x.device) if weights is None else weights

    def on_up_first(products):
        return activation(_swapped(products, -1) if activation.gated else products)

    offset = given.get("ep_rank", 0) * len(w2)
    return oracle.experts(x, first, second, ids, weights, offset, False, None, on_up_first, biases)


def _swapped(halves, axis):
    return halves.roll(halves.shape[axis] // 2, axis)


def call_for(
    format="block",
    tokens=7,
    device="cpu",
    activation=oracle.PLAIN,
    experts=8,
    top_k=4,
    ep=(1, 0),
    sizes=(256, 128),
    seed=0,
):
    """`format` is block, per-tensor or bf16. `experts` are those of this rank, of `ep[0]`."""
    kind = "block" if format == "block" else "per-tensor"
    stored = problems.experts(experts, *sizes, kind, device, activation)
    w1, s1, w2, s2 = (each.clone() for each in stored.tensors)
    x = problems.activations(tokens, sizes[0], device, seed)
    if format == "block":
        scales = [s1, s2]
    elif format == "per-tensor":
        x = (x.float() / _INPUT_SCALE).clamp(-448, 448).to(FP8)
        step = torch.linspace(240, 480, experts, device=device) / 448
        scales = [s1[:, 0] * _INPUT_SCALE, 1 / step, s2 * step, s2.new_tensor(_INPUT_SCALE)]
    else:
        pairs, scales = ((w1, s1[:, 0]), (w2, s2)), []
        w1, w2 = ((w.float() * scale[:, None, None]).bfloat16() for w, scale in pairs)
    logits = torch.randn(tokens, experts * ep[0], generator=problems.generator(seed)).to(device)
    best, ids = logits.topk(top_k)
    arguments = {
        "input": x,
        "token_selected_experts": ids.int(),
        "token_final_scales": best.softmax(-1),
        "fc1_expert_weights": w1,
        "fc2_expert_weights": w2,
        "output_dtype": torch.bfloat16,
        "quant_scales": scales,
        "ep_size": ep[0],
        "ep_rank": ep[1],
        "use_deepseek_fp8_block_scale": format == "block",
    }
    if activation.name != "SwiGLU":
        arguments["activation_type"] = fused_moe.ActivationType[_MEMBERS[activation.name]]
    for name in ("alpha", "beta", "limit"):
        if (value := getattr(activation, name)) != getattr(oracle.PLAIN, name):
            arguments[f"swiglu_{name}"] = torch.full((experts,), float(value), device=device)
    for number, bias in enumerate(stored.biases, start=1):
        arguments[f"fc{number}_expert_biases"] = bias.bfloat16()
    return CutlassCall(arguments, activation)


def mxfp4_arguments(scales):
    """Makes `call_for`'s default layer one of four bits for Hopper. Only its shapes matter."""
    return {
        "fc1_expert_weights": torch.zeros(8, 256, 128, dtype=torch.uint8),
        "fc2_expert_weights": torch.zeros(8, 256, 64, dtype=torch.uint8),
        "quant_scales": scales,
        "use_w4_group_scaling": True,
    }


def humming_arguments(residuals):
    folded, residual = torch.zeros((8, 4, 2, 16, 4), dtype=torch.int32), torch.ones(residuals)
    scales = [folded, residual, torch.ones(()), folded, residual]
    return mxfp4_arguments(scales) | {"use_wfp4afp8_humming": True}
