"""Qwen3-Next's own architecture, but for its experts: one GDN layer, and then one of attention.

The head sizes are the real model's, since engines choose their kernels by them.
"""

import torch

_HEADS, _HEAD = 2, 256
# With one key head, vLLM 0.11.2 misreads the gates: it takes a strided view for contiguous.
_KEY_HEADS, _VALUE_HEADS, _GDN_HEAD, _CONVOLUTION = 2, 4, 128, 4


def config(model):
    return {
        "architectures": ["Qwen3NextForCausalLM"],
        "num_experts": model.count,
        "shared_expert_intermediate_size": model.inner,
        "num_attention_heads": _HEADS,
        "num_key_value_heads": _HEADS,
        "head_dim": _HEAD,
        "partial_rotary_factor": 0.25,
        "linear_num_key_heads": _KEY_HEADS,
        "linear_num_value_heads": _VALUE_HEADS,
        "linear_key_head_dim": _GDN_HEAD,
        "linear_value_head_dim": _GDN_HEAD,
        "linear_conv_kernel_dim": _CONVOLUTION,
        "layer_types": ["linear_attention", "full_attention"],
        "full_attention_interval": 2,  # SGLang reads this, and not `layer_types`.
    }


def tensors(model, random):
    """A norm's weight is added to one, so it is zero here. The shared expert adds nothing."""
    hidden, keys, values = model.hidden, _KEY_HEADS * _GDN_HEAD, _VALUE_HEADS * _GDN_HEAD

    def matrix(*shape):
        return torch.randn(shape, generator=random) / shape[-1] ** 0.5

    gdn = {
        "in_proj_qkvz.weight": matrix(2 * (keys + values), hidden),
        "in_proj_ba.weight": matrix(2 * _VALUE_HEADS, hidden),
        "conv1d.weight": matrix(2 * keys + values, 1, _CONVOLUTION),
        "norm.weight": torch.ones(_GDN_HEAD),
        "out_proj.weight": matrix(hidden, values),
        "dt_bias": torch.zeros(_VALUE_HEADS),
        "A_log": torch.linspace(-3, -1, _VALUE_HEADS),
    }
    attention = {
        "q_proj.weight": matrix(2 * _HEADS * _HEAD, hidden),  # With a gate for the output.
        **{f"{each}_proj.weight": matrix(_HEADS * _HEAD, hidden) for each in "kv"},
        **{f"{each}_norm.weight": torch.zeros(_HEAD) for each in "qk"},
        "o_proj.weight": matrix(hidden, _HEADS * _HEAD),
    }
    found = {"model.norm.weight": torch.zeros(hidden)}
    for layer, (kind, mixer) in enumerate((("linear_attn", gdn), ("self_attn", attention))):
        own = {f"{kind}.{name}": each for name, each in mixer.items()} | {
            "input_layernorm.weight": torch.zeros(hidden),
            "post_attention_layernorm.weight": torch.zeros(hidden),
            "mlp.gate.weight": matrix(model.count, hidden),
            "mlp.shared_expert_gate.weight": matrix(1, hidden),
            "mlp.shared_expert.gate_proj.weight": matrix(model.inner, hidden),
            "mlp.shared_expert.up_proj.weight": matrix(model.inner, hidden),
            "mlp.shared_expert.down_proj.weight": torch.zeros(hidden, model.inner),
        }
        found |= {f"model.layers.{layer}.{name}": each for name, each in own.items()}
    return found
