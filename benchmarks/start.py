"""What a server waits for: preparing 48 layers at its first start, and at its second.

python -m benchmarks.start [SHAPE]

Each start is a new process. The first has an empty cache, and the second what the first has left.
"""

import multiprocessing
import os
import sys
import tempfile
import time

import torch

import fi_compat as fc
from benchmarks import workload

LAYERS = 48


def timed(function, *args, **kwargs):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def start(shape):
    """Self-checks are included. Importing PyTorch and starting CUDA are not."""
    with torch.device("cuda"):
        weights = workload.random_weights(shape)
        batches = [workload.random_batches(shape, n)[0] for n in (*workload.TOKENS, 2, 321)]
    seconds = []
    for _ in range(LAYERS):
        layer, spent = timed(lambda: fc.prepare(weights, fc.SoftmaxRouter(shape.top_k)))
        seconds.append(spent)
    slowest = max(
        timed(fc.fp8_moe, x.to(half), layer, router_logits=logits.to(half))[1]
        for x, logits in batches
        for half in (torch.bfloat16, torch.float16)
    )
    print(
        f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {layer.plan.backend}: "
        f"{sum(seconds):.2f} s, of which {seconds[0]:.2f} s for the first layer. "
        f"The slowest call then takes {1e3 * slowest:.1f} ms."
    )


def main(name="Qwen3-Next"):
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        for _ in range(2):
            process = multiprocessing.get_context("spawn").Process(
                target=start, args=[workload.ALL_SHAPES[name]]
            )
            process.start()
            process.join()


if __name__ == "__main__":
    main(*sys.argv[1:])
