"""Searches the triton backend's tile sizes on this GPU, for backends/triton/configs.py.

python -m benchmarks.tune [--tokens N...] [--json FILE]
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
from pathlib import Path

import torch
from triton.runtime.errors import OutOfResources

from benchmarks import workload
from fi_compat.backends.tensors import Batch, as_stored
from fi_compat.backends.triton import configs
from fi_compat.backends.triton.configs import Strips, Tiles
from fi_compat.backends.triton.runner import TritonRunner
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.formats import BLOCK_FP8
from tests.backends.without_gpu import compiling_for

# By rows: (width, warps, stages), and for the second GEMM also repeats.
GATE_UP = {
    16: [(128, 4, 3), (128, 8, 5), (64, 4, 4)],
    32: [(128, 4, 3), (128, 8, 5), (64, 4, 4)],
    64: [(128, 8, 4), (64, 4, 3), (64, 4, 4)],
}
DOWN = {
    16: [(128, 4, 2, 1), (128, 4, 3, 1), (128, 4, 4, 4)],
    32: [(128, 4, 2, 1), (128, 4, 3, 1), (128, 4, 4, 4), (128, 4, 4, 8)],
    64: [(128, 4, 3, 1), (128, 4, 4, 4), (128, 4, 4, 8), (128, 4, 6, 8), (128, 4, 4, 16)],
}


def spec_of(shape):
    experts, top_k, hidden, inner = shape
    return LayerSpec(BLOCK_FP8, experts, experts, 0, hidden, inner, Routing("softmax", top_k, True))


def candidates(spec, tokens, gpu):
    """Yield configurations that vary one GEMM at a time. The GEMMs' times simply add up."""
    if tokens <= 8:
        usual = configs.choose(spec, 1, (9, 0))
        yield usual
    if tokens == 1:
        for width, (runs, warps) in itertools.product(
            (2, 4, 8, 16), ((128, 4), (256, 8), (512, 8))
        ):
            if 8 * runs < spec.hidden:
                yield usual._replace(gate_up=Strips(width, runs, warps))
            yield usual._replace(down=Strips(width, runs, warps))
    load = tokens * spec.routing.top_k / spec.num_experts
    if load > 10 and configs.can_specialise(spec, gpu.capability):
        yield configs.Grouped(configs.SPECIALISED, configs.SPECIALISED)
    for rows in GATE_UP:
        if tokens > 1 and (rows == 16 or load > rows / 5) and (rows == 64 or load < 2.6 * rows):
            down = Tiles(rows, 128, 4, 3)
            yield from (configs.Grouped(Tiles(rows, *each), down) for each in GATE_UP[rows])
            for depth in (128, 64):
                first = next(Tiles(rows, *each) for each in GATE_UP[rows] if each[0] == depth)
                yield from (configs.Grouped(first, Tiles(rows, *each)) for each in DOWN[rows])


def layer_of(shape, gpu):
    experts, _, hidden, inner = shape
    runner = TritonRunner(spec_of(shape), gpu)
    tensors = as_stored(workload.random_weights(experts, hidden, inner), None)
    return lambda config: (
        lambda x, logits: runner.run(tensors, Batch(x, None, logits), torch.empty_like(x), config)
    )


def precompile(job):
    """Fill Triton's disk cache, on a core of its own."""
    shape, config, gpu = job
    torch.set_num_threads(1)
    with compiling_for(10 * gpu.capability[0] + gpu.capability[1]):
        layer_of(shape, gpu)(config)(*workload.random_batches(1, shape[0], shape[2])[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=workload.TOKENS)
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool() as pool:  # Forked before CUDA starts.
        gpu = gpus.current()
        jobs = {
            (shape, config, gpu): None
            for tokens, shape in itertools.product(options.tokens, workload.SHAPES.values())
            for config in candidates(spec_of(shape), tokens, gpu)
        }
        pool.map(precompile, jobs, chunksize=4)

    torch.set_default_device("cuda")
    results = []
    for name, shape in workload.SHAPES.items():
        layer = layer_of(shape, gpu)
        for tokens in options.tokens:
            batches, times = workload.random_batches(tokens, shape[0], shape[2]), {}
            for config in dict.fromkeys(candidates(spec_of(shape), tokens, gpu)):
                with contextlib.suppress(OutOfResources):
                    times[config] = workload.graphed_microseconds(layer(config), batches, repeats=5)
            results += [(name, tokens, *config, time) for config, time in times.items()]
            best = min(times, key=times.get)
            print(f"{name:22} T={tokens:<5} {times[best]:7.1f} us", *map(tuple, best), flush=True)
    if options.json:
        options.json.write_text(json.dumps(results))


if __name__ == "__main__":
    main()
