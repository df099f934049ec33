"""Times a block FP8 layer on Hopper, from logits to output: fi_compat beside its peers, in one run.

python -m benchmarks.moe RESULTS.json [--shapes NAME...] [--held-out]

The peers need PyTorch 2.11 or later for CUDA 13, nvcc, cuda-bindings, jinja2 and tabulate.
"""

import argparse
import itertools
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import peers, report, workload
from benchmarks.peers import wheels
from fi_compat.layer.self_check import errors

SHAPES = workload.SHAPES | workload.HELD_OUT
CELLS = [(n, False) for n in workload.TOKENS] + [(n, True) for n in workload.ZIPF_TOKENS]
_FORK = multiprocessing.get_context("fork")
_SHAPES_AT_ONCE = 6


def ceilings():
    """Return this GPU's name, and its copied bytes and FP8 operations per microsecond."""
    torch.set_default_device("cuda")
    source, matrix = torch.randn(2**29), torch.randn(8192, 8192).to(torch.float8_e4m3fn)
    target, one = torch.empty_like(source), torch.ones(())
    runs = {
        "copy": lambda: target.copy_(source),
        "product": lambda: torch._scaled_mm(matrix, matrix.T, one, one, out_dtype=torch.bfloat16),
    }
    times = workload.microseconds_in_turns(runs)
    rates = {"bandwidth": 2 * source.nbytes / times["copy"], "rate": 2 * 8192**3 / times["product"]}
    return {"gpu": torch.cuda.get_device_name(), **rates}


def compiled_layers(shape, names):
    """Return the weights, and by name the layers, with each of their kernels run once."""
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    weights = workload.random_weights(shape)
    layers = {
        name: workload.Ours(shape, weights)
        if name == report.OURS
        else peers.layer(name, shape, weights)
        for name in names
    }
    for tokens in workload.TOKENS:
        batch = workload.random_batches(shape, tokens)[0]
        for layer in layers.values():
            for run in layer.variants(tokens).values():
                run(*batch)
        torch.cuda.empty_cache()
    return weights, layers


def fill_caches(shape, name):
    compiled_layers(shape, [name])


def scratch_bytes(run, batch):
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    output = run(*batch)
    return torch.cuda.max_memory_allocated() - before - output.nbytes


def measure_cell(shape, layers, reference, tokens, zipf):
    """A layer's result is its fastest variant's, and every variant must be right."""
    batches = workload.random_batches(shape, tokens, zipf)
    chosen = [logits.topk(shape.top_k).indices for _, logits in batches]
    local = [ids[ids < shape.local] for ids in chosen]
    runs = {
        (name, variant): run
        for name, layer in layers.items()
        for variant, run in layer.variants(tokens).items()
    }
    busiest = batches[max(range(len(batches)), key=lambda index: len(local[index]))]
    some = slice(None, None, max(1, tokens // 4))
    expected, ours = reference(busiest[0][some], busiest[1][some]), layers[report.OURS](*busiest)
    for key, run in runs.items():
        got = run(*busiest)
        distances = errors(got[some], expected)[0], errors(got, ours)[0]
        assert max(distances) < 0.08, f"{key} is wrong by {distances} at {tokens} tokens"

    times = workload.graphed_microseconds(runs, batches)
    fastest = {key[0]: key for key in sorted(times, key=times.get, reverse=True)}
    per_expert = 3 * shape.hidden * shape.inner
    active = statistics.mean(len(ids.unique()) for ids in local)
    return {
        "tokens": tokens,
        "zipf": zipf,
        "bytes": active * per_expert + 4 * tokens * shape.hidden,
        "operations": 2 * per_expert * statistics.mean(map(len, local)),
        "us": {name: times[key] for name, key in fastest.items()},
        "scratch": {name: scratch_bytes(runs[key], busiest) for name, key in fastest.items()},
    }


def measure_shape(name, all_ready, gpu):
    """Shapes are set up side by side, and then have the GPU to themselves in turn."""
    try:
        shape = SHAPES[name]
        weights, layers = compiled_layers(shape, [report.OURS, *peers.NAMES])
        reference = workload.Ours(shape, weights, "reference")
        reference(*workload.random_batches(shape, 1)[0])
        torch.cuda.synchronize()
    finally:
        all_ready.wait()
    with gpu:
        cells = [{"shape": name, **measure_cell(shape, layers, reference, *cell)} for cell in CELLS]
        torch.cuda.empty_cache()
    print(f"measured {name}", flush=True)
    return cells


def in_processes(function, jobs, at_once=None):
    with ProcessPoolExecutor(at_once, _FORK) as pool:
        return [each.result() for each in [pool.submit(function, *job) for job in jobs]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(workload.SHAPES))
    parser.add_argument("--held-out", action="store_true", help="add the shapes not tuned on")
    options = parser.parse_args()
    names = options.shapes + list(workload.HELD_OUT) * options.held_out

    wheels.folder()
    everyone = *reversed(peers.NAMES), report.OURS
    in_processes(fill_caches, [(SHAPES[s], n) for n, s in itertools.product(everyone, names)], 16)
    (results,) = in_processes(ceilings, [()], 1)
    results["cells"] = []
    with _FORK.Manager() as manager:
        for first in range(0, len(names), _SHAPES_AT_ONCE):
            some = names[first : first + _SHAPES_AT_ONCE]
            locks = manager.Barrier(len(some)), manager.Lock()
            for cells in in_processes(measure_shape, [(name, *locks) for name in some], len(some)):
                results["cells"] += cells
            options.results.write_text(json.dumps(results))
    report.show(results)


if __name__ == "__main__":
    main()
