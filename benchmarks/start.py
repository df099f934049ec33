"""What a server waits for on a fresh machine: the first `prepare`, and each size's first call.

python -m benchmarks.start [SHAPE]
"""

import os
import sys
import tempfile
import time

import torch

import fi_compat as fc
from benchmarks import workload


def timed(function, *args, **kwargs):
    torch.cuda.synchronize()
    start = time.perf_counter()
    result = function(*args, **kwargs)
    torch.cuda.synchronize()
    return result, time.perf_counter() - start


def main(name="Qwen3-30B"):
    shape = workload.SHAPES[name]
    with torch.device("cuda"):
        weights = workload.random_weights(shape)
        batches = [workload.random_batches(shape, n)[0] for n in (*workload.TOKENS, 2, 321)]
    with tempfile.TemporaryDirectory() as os.environ["TRITON_CACHE_DIR"]:
        layer, first = timed(fc.prepare, weights, fc.SoftmaxRouter(shape.top_k))
        _, again = timed(fc.prepare, weights, fc.SoftmaxRouter(shape.top_k))
        slowest = max(
            timed(fc.fp8_moe, x.to(half), layer, router_logits=logits.to(half))[1]
            for x, logits in batches
            for half in (torch.bfloat16, torch.float16)
        )
    print(f"{torch.cuda.get_device_name()}, {os.cpu_count()} cores, {name}, {layer.plan.backend}")
    print(f"first prepare {first:.1f} s, next {again:.2f} s, slowest call {1e3 * slowest:.1f} ms")


if __name__ == "__main__":
    main(*sys.argv[1:])
