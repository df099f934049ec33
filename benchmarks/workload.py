"""The layers that are measured, and the clock."""

import math
import statistics
from typing import NamedTuple

import torch

import fi_compat as fc


class Shape(NamedTuple):
    """One rank's share of a layer. It holds the first `local` experts."""

    experts: int
    local: int
    top_k: int
    hidden: int
    inner: int
    format: str = "block"
    activation: object = fc.SwiGLU()


SHAPES = {  # Only the sizes are the models': routing is softmax throughout.
    "Qwen3-30B": Shape(128, 128, 8, 2048, 768),
    "Qwen3-Next": Shape(512, 512, 10, 2048, 512),
    "Qwen3-Next TP2": Shape(512, 512, 10, 2048, 256),
    "DeepSeek-V3 TP8": Shape(256, 256, 8, 7168, 256),
    "Qwen3-235B TP4": Shape(128, 128, 8, 4096, 384),
    "DeepSeek-V3 EP8": Shape(256, 32, 8, 7168, 2048),
    "Mixtral TP2": Shape(8, 8, 2, 4096, 7168),
    "Qwen3.5-35B": Shape(256, 256, 8, 2048, 512),
}
HELD_OUT = {  # Never tune on these: they show whether the rules carry over.
    "GLM-4.5-Air": Shape(128, 128, 8, 4096, 1408),
    "Qwen3-Coder TP4": Shape(160, 160, 8, 6144, 640),
    "MiniMax-M2 EP4": Shape(256, 64, 8, 3072, 1536),
    "Llama 4 Scout TP4": Shape(16, 16, 1, 5120, 2048),
}
CLAMPED, GPT_OSS = fc.SwiGLU(limit=10.0), fc.SwiGLU(alpha=1.702, beta=1.0, limit=7.0)
_V4_FLASH, _V4_PRO = Shape(256, 256, 6, 4096, 2048), Shape(384, 384, 6, 7168, 3072)
GROUPS = {  # By name: the shapes that were tuned on, and those held out.
    "block": (SHAPES, HELD_OUT),
    "clamped": (
        {
            "DeepSeek-V4-Flash TP4": _V4_FLASH._replace(inner=512, activation=CLAMPED),
            "DeepSeek-V4-Flash EP8": _V4_FLASH._replace(local=32, activation=CLAMPED),
        },
        {
            "DeepSeek-V4-Pro TP8": _V4_PRO._replace(inner=384, activation=CLAMPED),
            "DeepSeek-V4-Pro EP16": _V4_PRO._replace(local=24, activation=CLAMPED),
        },
    ),
    "tensor-and-channel": (
        {
            "GLM-4.6 TP4, per-channel": Shape(160, 160, 8, 5120, 384, "per-channel"),
            "Mixtral TP2, per-tensor": Shape(8, 8, 2, 4096, 7168, "per-tensor"),
            "Nemotron 3 Nano, per-tensor": Shape(128, 128, 6, 2688, 1856, "per-tensor", fc.ReLU2()),
        },
        {
            "GLM-4.5-Air TP2, per-channel": Shape(128, 128, 8, 4096, 704, "per-channel"),
            "Llama 4 Maverick TP8, per-tensor": Shape(128, 128, 1, 5120, 1024, "per-tensor"),
        },
    ),
    "four-bits": (
        {
            "gpt-oss-120b, MXFP4": Shape(128, 128, 4, 2880, 2880, "mxfp4", GPT_OSS),
            "DeepSeek-V4-Flash TP4, MXFP4": Shape(256, 256, 6, 4096, 512, "mxfp4", CLAMPED),
            "MiniMax-M2 TP4, NVFP4": Shape(256, 256, 8, 3072, 384, "nvfp4"),
        },
        {
            "gpt-oss-20b, MXFP4": Shape(32, 32, 4, 2880, 2880, "mxfp4", GPT_OSS),
            "Qwen3-235B TP2, NVFP4": Shape(128, 128, 8, 4096, 768, "nvfp4"),
        },
    ),
}
ALL_SHAPES = {
    name: each for both in GROUPS.values() for some in both for name, each in some.items()
} | {"Mixtral-8x22B TP4": Shape(8, 8, 2, 6144, 4096)}  # Of those tried, the closest to its peers.
INPUT_SCALES = 6 / 448, 64 / 448
"""For the two GEMMs of peers that take static scales."""
TOKENS = 1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192
ZIPF_TOKENS = 32, 512, 4096
_CLASSES = {
    "block": fc.BlockFp8Weights,
    "per-tensor": fc.PerTensorFp8Weights,
    "per-channel": fc.PerChannelFp8Weights,
    "mxfp4": fc.Mxfp4Weights,
    "nvfp4": fc.Nvfp4Weights,
}
_FP4_DEVIATION = 2.9


class Ours:
    """A prepared layer, as a function from tokens and logits to output."""

    def __init__(self, shape, weights, backend="triton"):
        self._layer = fc.prepare(weights, fc.SoftmaxRouter(shape.top_k), backend, self_check=False)

    def __call__(self, x, logits):
        return fc.fp8_moe(x, self._layer, router_logits=logits)

    def variants(self, tokens):
        return {"": self}


def random_weights(shape):
    """Where the activation has a limit, the first matrix's results are large enough to reach it."""
    first_rows = shape.inner * (2 if shape.activation.gated else 1)
    gain = 4 if getattr(shape.activation, "limit", None) else 1
    first = _random_matrix(shape, first_rows, shape.hidden, gain)
    second = _random_matrix(shape, shape.hidden, shape.inner, 1)
    options = {"num_experts": shape.experts, "expert_offset": 0, "activation": shape.activation}
    if shape.activation == GPT_OSS:
        for name, rows in (("gate_up_bias", first_rows), ("down_bias", shape.hidden)):
            options[name] = torch.randn(shape.local, rows, dtype=torch.bfloat16) / 4
    return _CLASSES[shape.format](*first[:2], *second[:2], *first[2:], *second[2:], **options)


def _random_matrix(shape, rows, depth, gain):
    """Return its values, its scales, and any global scale."""
    size, count = gain / math.sqrt(depth), shape.local
    if shape.format.endswith("fp4"):
        values = torch.randint(256, (count, rows, depth // 2), dtype=torch.uint8)
        if shape.format == "mxfp4":
            power = 127 + round(math.log2(size / _FP4_DEVIATION))
            scales = torch.randint(
                power - 1, power + 1, (count, rows, depth // 32), dtype=torch.uint8
            )
            return values, scales
        scales = (100 + 200 * torch.rand(count, rows, depth // 16)).to(torch.float8_e4m3fn)
        return values, scales, (0.5 + torch.rand(count)) * size / (200 * _FP4_DEVIATION)
    values = torch.empty(count, rows, depth, dtype=torch.float8_e4m3fn)
    if values.is_cuda:  # Zeros would draw less power, and run faster.
        for some in values.split(1 + 2**25 // (rows * depth)):
            some.copy_((100 * torch.randn(some.shape)).clamp(-448, 448))
    grids = {"block": (rows // 128, depth // 128), "per-channel": (rows,), "per-tensor": ()}
    return values, (0.5 + torch.rand(count, *grids[shape.format])) * size / 100


def random_batches(shape, tokens, zipf=False):
    """Several, so that a small batch's experts are not simply found in L2 again.

    With `zipf`, the expert that is nth in popularity is drawn in proportion to 1 / n.
    """
    torch.manual_seed(tokens)
    rank = 1 + torch.randperm(shape.experts)
    batches = []
    for _ in range(16 if tokens <= 8 else 4 if tokens <= 1024 else 2):
        logits = torch.randn(tokens, shape.experts)
        if zipf:
            logits = -(rank * logits.exponential_()).log()
        batches.append((torch.randn(tokens, shape.hidden, dtype=torch.bfloat16), logits))
    return batches


def microseconds_in_turns(runs, repeats=11):
    """The median for each of `runs`, a dict of functions. Taking turns, they share any drift.

    L2 is filled with other data before each turn. Otherwise a kernel that asks L2 to evict its own
    reads first would find there the weights that the run before it left.
    """
    order, samples = list(runs), {name: [] for name in runs}
    other_data = torch.zeros(2**25, device="cuda")
    for _ in range(repeats):
        order.append(order.pop(0))
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            other_data.sum().item()
            start.record()
            runs[name]()
            end.record()
            end.synchronize()
            samples[name].append(1e3 * start.elapsed_time(end))
    return {name: statistics.median(each) for name, each in samples.items()}


def graphed_microseconds(layers, batches, repeats=11):
    """Time each `layer(x, logits)` of a dict per batch, with all the batches in one CUDA graph."""
    graphs, pool, stream = {}, torch.cuda.graph_pool_handle(), torch.cuda.Stream()
    for name, layer in layers.items():
        for batch in batches:
            layer(*batch)
        graphs[name] = graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            graph.capture_begin(pool)
            for batch in batches:
                layer(*batch)
            graph.capture_end()
        graph.replay()
    times = microseconds_in_turns({name: each.replay for name, each in graphs.items()}, repeats)
    return {name: time / len(batches) for name, time in times.items()}
