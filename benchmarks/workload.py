"""The layers that are measured, and the clock."""

import statistics

import torch

import fi_compat as fc

SHAPES = {  # experts, top_k, hidden, intermediate; softmax routing and block FP8 throughout
    "Qwen3-30B TP1": (128, 8, 2048, 768),
    "Qwen3-Next TP1": (512, 10, 2048, 512),
    "Qwen3-Next TP2": (512, 10, 2048, 256),
    "DeepSeek-V3 shape TP8": (256, 8, 7168, 256),
}
TOKENS = (1, 16, 64, 256, 1024, 8192)


def random_weights(experts, hidden, inner):
    """On a GPU they hold normal values: zeros would draw less power and run faster."""
    tensors = []
    for rows, depth in ((2 * inner, hidden), (hidden, inner)):
        values = torch.empty(experts, rows, depth, dtype=torch.float8_e4m3fn)
        if values.is_cuda:
            for some in values.split(16):
                some.copy_((100 * torch.randn(some.shape)).clamp(-448, 448))
        tensors += [values, (0.5 + torch.rand(experts, rows // 128, depth // 128)) * 2e-4]
    return fc.BlockFp8Weights(*tensors)


def random_batches(tokens, experts, hidden):
    """Several, so that a small batch's experts are not simply found in L2 again."""
    return [
        (torch.randn(tokens, hidden, dtype=torch.bfloat16), torch.randn(tokens, experts))
        for _ in range(16 if tokens <= 64 else 4)
    ]


def microseconds(run, repeats=15):
    events = [torch.cuda.Event(enable_timing=True) for _ in range(2 * repeats)]
    pairs = list(zip(events[::2], events[1::2], strict=True))
    for start, end in pairs:
        start.record()
        run()
        end.record()
        end.synchronize()
    return 1e3 * statistics.median(start.elapsed_time(end) for start, end in pairs)


def graphed_microseconds(layer, batches, repeats=15):
    """Time `layer(x, logits)` per batch, replaying all the batches as one CUDA graph."""
    layer(*batches[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for batch in batches:
            layer(*batch)
    graph.replay()
    return microseconds(graph.replay, repeats) / len(batches)
