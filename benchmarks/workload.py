"""The layers that are measured, and the clock."""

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


SHAPES = {  # Only the sizes are the models': routing is softmax, and weights block FP8, throughout.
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
TOKENS = 1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192
ZIPF_TOKENS = 32, 512, 4096


class Ours:
    """A prepared layer, as a function from tokens and logits to output."""

    def __init__(self, shape, weights, backend="triton"):
        self._layer = fc.prepare(weights, fc.SoftmaxRouter(shape.top_k), backend, self_check=False)

    def __call__(self, x, logits):
        return fc.fp8_moe(x, self._layer, router_logits=logits)

    def variants(self, tokens):
        return {"": self}


def random_weights(shape):
    """On a GPU they hold normal values: zeros would draw less power and run faster."""
    tensors = []
    for rows, depth in ((2 * shape.inner, shape.hidden), (shape.hidden, shape.inner)):
        values = torch.empty(shape.local, rows, depth, dtype=torch.float8_e4m3fn)
        if values.is_cuda:
            for some in values.split(1 + 2**25 // (rows * depth)):
                some.copy_((100 * torch.randn(some.shape)).clamp(-448, 448))
        tensors += [values, (0.5 + torch.rand(shape.local, rows // 128, depth // 128)) * 2e-4]
    return fc.BlockFp8Weights(*tensors, num_experts=shape.experts, expert_offset=0)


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
    """The median for each of `runs`, a dict of functions. Taking turns, they share any drift."""
    order, samples = list(runs), {name: [] for name in runs}
    for _ in range(repeats):
        order.append(order.pop(0))
        for name in order:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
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
        layer(*batches[0])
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
