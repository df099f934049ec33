"""Runs one Qwen3-Next layer, with random weights: full size on a GPU, narrower on a CPU."""

import torch

import fi_compat as fc

device = "cuda" if torch.cuda.is_available() else "cpu"
hidden, inner = (2048, 512) if device == "cuda" else (128, 128)
gate_up = torch.randn(512, 2 * inner, hidden, dtype=torch.bfloat16, device=device) / hidden**0.5
down = torch.randn(512, hidden, inner, dtype=torch.bfloat16, device=device) / inner**0.5

weights = fc.BlockFp8Weights.quantize(gate_up, down)
layer = fc.prepare(weights, fc.SoftmaxRouter(top_k=10))

x = torch.randn(16, hidden, dtype=torch.bfloat16, device=device)
y = fc.fp8_moe(x, layer, router_logits=torch.randn(16, 512, device=device))
print(f"Qwen3-Next layer: output {list(y.shape)} from the {layer.plan.backend} backend")
