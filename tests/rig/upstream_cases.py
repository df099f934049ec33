"""The shapes, routings and layouts of FlashInfer's own FP8 MoE tests, restated as our cases.

Read from its tests at tag v0.4.1 and at commit fb28d7242 (2026-08-22).
"""

import itertools

import torch

from fi_compat.fused_moe import ActivationType, Fp8QuantizationType
from tests.support.cases import SMALL, Case
from tests.support.oracle import Rule

_ALL = ("plain", "shuffled", "shuffled blocked")
_PLAIN = ("plain",)
_BOTH = ("block", "static")
_BLOCK = ("block",)


def _deepseek(top_k, groups=(1, 1), scale=2.5):
    return Rule("DeepSeekV3", top_k, groups, scale)


# Routing, experts, formats, block layouts, tokens, hidden sizes, intermediate sizes, twists.
_TABLE = [
    (_deepseek(8, (12, 4)), 384, _BLOCK, _ALL, (1, 8, 1024), (1024,), (384, 768, 1024), ""),
    (_deepseek(8, (8, 4)), 256, _BLOCK, _ALL, (1, 8, 1024, 3072), (1024,),
     (384, 512, 768, 1024, 2048), ""),
    (_deepseek(6), 72, _BLOCK, _ALL, (1, 8, 1024), (1024,), (384, 768, 1024), ""),
    (_deepseek(6), 384, _BOTH, _ALL, (8, 32), (512,), (512,), ""),
    (_deepseek(22), 512, _BOTH, _ALL, (8, 32), (512,), (512,), ""),
    (_deepseek(8, scale=1.0), 1024, _BLOCK, _PLAIN, (8,), (512,), (512,), ""),
    (_deepseek(6, (8, 4)), 256, _BLOCK, _PLAIN, (8,), (512,), (512,), "bf16-logits"),
    (Rule("Llama4", 1), 128, ("static",), _PLAIN, (1, 8, 768, 3072), (1024,),
     (384, 768, 1024, 2048), "bf16-logits"),
    (Rule("Renormalize", 8), 128, _BOTH, _ALL, (8, 3072), (1024,), (384, 768, 1024), "bf16-logits"),
    (Rule("Renormalize", 8), 128, _BOTH, _PLAIN, (8, 3072), (1024,), (384,), "bf16-logits zeros"),
    (Rule("Renormalize", 10), 512, _BOTH, _ALL, (8, 3072), (1024,), (512,), "bf16-logits"),
    (Rule("Renormalize", 32), 2048, _BLOCK, _ALL, (8, 3072), (1024,), (384,), "bf16-logits"),
    (Rule("Renormalize", 4), 64, _BLOCK, _PLAIN, (5, 8, 12, 16), (512,), (512,), ""),
    (Rule("Renormalize", 8), 256, _BLOCK, _PLAIN, (256,), (1024,), (512,), ""),
    (Rule("Sigmoid", 8), 128, _BOTH, _ALL, (8, 3072), (1024,), (384, 768, 1024), ""),
    (Rule("TopKSigmoid", 8), 128, _BOTH, _ALL, (8, 3072), (1024,), (384, 768, 1024), ""),
    (Rule("TopKSigmoid", 8), 256, _BLOCK, _PLAIN, (8,), (512,), (512,), "bf16-logits"),
    (Rule("Default", 8), 128, _BLOCK, _PLAIN, (8,), (512,), (512,), ""),
    (Rule("SigmoidRenorm", 8), 128, _BLOCK, _PLAIN, (8,), (512,), (512,), ""),
    (Rule("MiniMax2", 6), 256, _BLOCK, _PLAIN, (8,), (512,), (512,), ""),
    (Rule("Renormalize", 2), 8, _BOTH, _PLAIN, (8, 64), (1024, 2048), (1024, 2048), "pre-routed"),
    (Rule("Renormalize", 4), 16, _BOTH, _PLAIN, (8, 64), (1024, 2048), (1024, 2048),
     "pre-routed pair"),
]  # fmt: skip


def upstream_cases(full_size):
    """Yield (case, layout). Off a GPU: each routing and format once, small, in its last layout."""
    for rule, experts, formats, layouts, tokens, hidden, inner, twists in _TABLE:
        if not full_size:
            layouts, tokens, hidden, inner = layouts[-1:], tokens[:1], (128,), (128,)
        for format, width, size in itertools.product(formats, hidden, inner):
            for layout, count in itertools.product(
                layouts if format == "block" else _PLAIN, tokens
            ):
                name = f"{rule.method}-{experts}x{rule.top_k}-H{width}"
                yield Case(name, rule, experts, count, format, None, width, size, twists), layout


def _per_expert(call):
    return torch.ones(call.arguments["local_num_experts"], device=call.values.device)


# Those tests' other axes. Activations and biases are checked by value in test_activations.py.
# Each has a case, a value, and the builds that take it.
OPTIONS = {
    "activation_type": (
        SMALL.but(format="static"),
        lambda call: ActivationType.SwigluBias,
        ">=0.6.3,!=0.6.8",
    ),
    "fp8_quantization_type": (SMALL, lambda call: Fp8QuantizationType.MxFp8, ">=0.6.4"),
    "gemm1_alpha": (SMALL, _per_expert, ">=0.6.18"),
    "gemm1_beta": (SMALL, _per_expert, ">=0.6.18"),
    "gemm1_clamp_limit": (SMALL, _per_expert, ">=0.6.18"),
    "valid_intermediate_size": (SMALL, lambda call: 96, ">=0.7"),
}
