"""A whole Qwen3-Next MoE block: fi_compat's routed experts beside the model's shared one.

python examples/shared_expert.py (builds a small model with random weights)
"""

import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen3NextConfig

import fi_compat as fc

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
config = Qwen3NextConfig(
    num_hidden_layers=1,
    layer_types=["full_attention"],
    hidden_size=128,
    num_experts=16,
    moe_intermediate_size=128,
    shared_expert_intermediate_size=128,
    vocab_size=32,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).to(device)
block = model.model.layers[0].mlp

with tempfile.TemporaryDirectory() as folder:
    model.save_pretrained(folder)
    weights, router, gate = fc.load_layer(folder, 0, device=device)
layer = fc.prepare(weights, router)


def moe_block(x):
    routed = fc.fp8_moe(x, layer, router_logits=x @ gate.T.to(x.dtype))
    # Every token passes through the shared expert, a dense MLP that has a sigmoid gate of its own.
    # With several ranks, add it once, after summing `routed`.
    return routed + torch.sigmoid(block.shared_expert_gate(x)) * block.shared_expert(x)


with torch.no_grad():
    x = torch.randn(1, 16, config.hidden_size, dtype=torch.bfloat16, device=device)
    expected = block(x).float()
    error = (moe_block(x) - expected).norm() / expected.norm()
print(f"Qwen3-Next block: {error:.1%} from transformers' own, on the {layer.plan.backend} backend")
