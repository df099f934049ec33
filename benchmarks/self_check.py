"""What the self-check adds to `prepare` for a full-size layer, once its kernels are compiled.

python -m benchmarks.self_check [VERSION]

With a version, FlashInfer's kernels run through the rig, whose stand-in GEMM is far slower than
the real one.
"""

import statistics
import sys
import time
import warnings

import torch

import fi_compat as fc
from benchmarks import workload
from tests.rig import seams

SHAPES = "Qwen3-Next", "DeepSeek-V3 TP8"


def seconds(weights, router, backend, self_check):
    torch.cuda.synchronize()
    start = time.perf_counter()
    fc.prepare(weights, router, backend, self_check=self_check)
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main(version=None, turns=3):
    if version:
        seams.install(version, "hopper")
    warnings.simplefilter("ignore", fc.FiCompatWarning)
    for name in SHAPES:
        shape = workload.SHAPES[name]
        with torch.device("cuda"):
            layer = workload.random_weights(shape), fc.SoftmaxRouter(shape.top_k)
        backend = "trtllm" if version else "triton"
        without, checked = (
            statistics.median(seconds(*layer, backend, check) for _ in range(turns))
            for check in (False, True)
        )
        print(f"{name}, {backend}: {without:.2f} s, and {checked - without:.2f} s more", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
