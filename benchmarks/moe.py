"""Times a block FP8 layer from logits to output: fi_compat, a peer and the floor, in one run.

python -m benchmarks.moe [--peer MODULE:FUNCTION] [--json FILE]

The peer is vLLM's Triton path when vLLM is installed. Another is a function that takes the
weights, top_k and the token count, and returns its variants as a list of `(x, logits) -> output`.
"""

import argparse
import importlib.util
import json
import pkgutil
import statistics
from pathlib import Path

import torch

import fi_compat as fc
from benchmarks import workload

LONG_BATCH = 81_920


def vllm_peer(weights, top_k, tokens):
    from vllm.model_executor.layers.fused_moe.config import fp8_w8a8_moe_quant_config
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_experts
    from vllm.model_executor.layers.fused_moe.router.fused_topk_router import fused_topk

    scales = weights.gate_up_scale, weights.down_scale
    quantization = fp8_w8a8_moe_quant_config(*scales, block_shape=[128, 128])

    def run(x, logits):
        choice = fused_topk(x, logits, top_k, renormalize=True)[:2]
        return fused_experts(x, weights.gate_up, weights.down, *choice, quant_config=quantization)

    return [run]


def ceilings():
    """Return this GPU's copied bytes and FP8 operations per microsecond."""
    source, matrix = torch.randn(2**28), torch.randn(8192, 8192).to(torch.float8_e4m3fn)
    target, one = torch.empty_like(source), torch.ones(())
    copy = workload.microseconds(lambda: target.copy_(source))
    product = workload.microseconds(
        lambda: torch._scaled_mm(matrix, matrix.T, one, one, out_dtype=torch.bfloat16)
    )
    return 2 * source.nbytes / copy, 2 * 8192**3 / product


def scratch_bytes(run, batch):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output = run(*batch)
    return torch.cuda.max_memory_allocated() - before - output.nbytes


def measure(shape, tokens, weights, layer, peer, bandwidth, rate):
    experts, top_k, hidden, inner = shape
    batches = workload.random_batches(tokens, experts, hidden)[: 1 if tokens > 8192 else None]
    active = statistics.mean(len(logits.topk(top_k).indices.unique()) for _, logits in batches)
    moved = active * 3 * hidden * inner + 4 * tokens * hidden

    def ours(x, logits):
        return fc.fp8_moe(x, layer, router_logits=logits)

    cell = {
        "floor_us": max(moved / bandwidth, 6 * tokens * top_k * hidden * inner / rate),
        "us": workload.graphed_microseconds(ours, batches),
        "scratch": scratch_bytes(ours, batches[0]),
    }
    if peer:
        variants = peer(weights, top_k, tokens)
        theirs = variants[0](*batches[0]).float()
        difference = (ours(*batches[0]) - theirs).norm() / theirs.norm()
        assert difference < 0.08, f"{difference:.3f} from the peer at {tokens} tokens"
        times = {run: workload.graphed_microseconds(run, batches) for run in variants}
        best = min(times, key=times.get)
        cell |= {"peer_us": times[best], "peer_scratch": scratch_bytes(best, batches[0])}
    return cell


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=pkgutil.resolve_name)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    peer = options.peer or (vllm_peer if importlib.util.find_spec("vllm") else None)

    torch.set_default_device("cuda")
    limits, gpu, cells = ceilings(), torch.cuda.get_device_name(), []
    print(f"{gpu}: copy {limits[0] / 1e6:.2f} TB/s, FP8 {limits[1] / 1e6:.0f} TFLOP/s")
    for name, shape in workload.SHAPES.items():
        weights = workload.random_weights(shape[0], *shape[2:])
        layer = fc.prepare(weights, fc.SoftmaxRouter(shape[1]))
        for tokens in (*workload.TOKENS, LONG_BATCH):
            cell = measure(shape, tokens, weights, layer, peer, *limits)
            cells.append({"shape": name, "tokens": tokens, **cell})
            line = f"{name:22} T={tokens:<6} floor {cell['floor_us']:7.1f} us"
            line += (
                f" | {layer.plan.backend} {cell['us']:8.1f} us {cell['scratch'] / 2**20:7.2f} MiB"
            )
            if peer:
                line += f" | peer {cell['peer_us']:8.1f} us {cell['peer_scratch'] / 2**20:8.2f} MiB"
                line += f" | {cell['peer_us'] / cell['us']:.2f}x"
            print(line, flush=True)
    if peer:
        ratios = [cell["peer_us"] / cell["us"] for cell in cells if cell["tokens"] < LONG_BATCH]
        print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
    if options.json:
        options.json.write_text(json.dumps({"gpu": gpu, "cells": cells}, indent=1))


if __name__ == "__main__":
    main()
