"""How far single rows stray in a layer with very few intermediate values.

python -m tests.scripts.narrow prints the table in docs/api.md, for Triton if there is a GPU.
"""

import torch

import fi_compat as fc
from tests.support import oracle

HIDDEN, TOKENS = 512, 32_768


def _rounded(values):
    """To FP8, with a scale for each 128 values of a row."""
    blocks = values.view(len(values), -1, min(128, values.shape[1]))
    scales = blocks.abs().amax(-1, keepdim=True) / 448
    return ((blocks / scales).to(oracle.FP8).float() * scales).flatten(1)


def row_errors(inner, device):
    """One expert, so that nothing averages out. On a CPU, plain FP8 rounding is measured."""
    generator = torch.Generator().manual_seed(inner)
    gate_up, down, x = (
        torch.randn(shape, generator=generator).to(device)
        for shape in ((1, 2 * inner, HIDDEN), (1, HIDDEN, inner), (TOKENS, HIDDEN))
    )
    weights = fc.PerChannelFp8Weights.quantize(gate_up / HIDDEN**0.5, down / inner**0.5)
    first = weights.gate_up[0].float() * weights.gate_up_scale[0, :, None]
    second = weights.down[0].float() * weights.down_scale[0, :, None]
    x = x.bfloat16()

    def through(rounding):
        gate, up = (rounding(x.float()) @ first.T).chunk(2, 1)
        return rounding(torch.nn.functional.silu(gate) * up) @ second.T

    exact = through(lambda values: values)
    if device == "cpu":
        got = through(_rounded)
    else:
        layer = fc.prepare(weights, fc.SoftmaxRouter(1), "triton")
        got = fc.fp8_moe(x, layer, router_logits=torch.zeros(TOKENS, 1, device=device))
    return (got - exact).norm(dim=1) / exact.norm(dim=1)


if __name__ == "__main__":
    for size in (16, 32, 64, 128):
        rows = row_errors(size, "cuda" if torch.cuda.is_available() else "cpu")
        print(f"| {size} | {int((rows > 0.15).sum())} | {rows.max():.2f} |")
