"""Times a layer on Hopper, from logits to output: fi_compat beside its peers, in one run.

python -m benchmarks.moe RESULTS.json [--groups NAME...] [--shapes NAME...] [--held-out]

The peers need PyTorch 2.11 or later for CUDA 13, nvcc, cuda-bindings, jinja2 and tabulate.
Those of other formats than block FP8 need vLLM and humming installed, as peers/wheels.py pins them.
"""

import argparse
import json
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from benchmarks import peers, report, workload
from benchmarks.peers import vllm_layers, wheels
from fi_compat.layer.self_check import errors

SHAPES = workload.ALL_SHAPES
CELLS = [(n, False) for n in workload.TOKENS] + [(n, True) for n in workload.ZIPF_TOKENS]
_FORK = multiprocessing.get_context("fork")
_SHAPES_AT_ONCE = 7


def ceilings():
    """Return this GPU's name, and its copied bytes and its operations per microsecond."""
    torch.set_default_device("cuda")
    source, matrix = torch.randn(2**29), torch.randn(8192, 8192).to(torch.float8_e4m3fn)
    target, one, wide = torch.empty_like(source), torch.ones(()), matrix.bfloat16()
    runs = {
        "copy": lambda: target.copy_(source),
        "product": lambda: torch._scaled_mm(matrix, matrix.T, one, one, out_dtype=torch.bfloat16),
        "bf16": lambda: wide @ wide.T,
    }
    times = workload.microseconds_in_turns(runs)
    rates = {"bandwidth": 2 * source.nbytes / times["copy"], "rate": 2 * 8192**3 / times["product"]}
    return {"gpu": torch.cuda.get_device_name(), **rates, "bf16 rate": 2 * 8192**3 / times["bf16"]}


def compiled_layers(shape):
    """Return the weights, and by name the layers, with each of their kernels run once."""
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    weights = workload.random_weights(shape)
    makers = {report.OURS: workload.Ours} | peers.layers_for(shape)
    layers = {name: make(shape, weights) for name, make in makers.items()}
    for tokens in workload.TOKENS:
        batch = workload.random_batches(shape, tokens)[0]
        for layer in layers.values():
            for run in layer.variants(tokens).values():
                run(*batch)
        torch.cuda.empty_cache()
    return weights, layers


def scratch_bytes(shape, run, batch):
    if shape.format != "block":
        vllm_layers.forget_workspace()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    torch.cuda.reset_peak_memory_stats()
    output = run(*batch)
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before - output.nbytes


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
        # Two right results, rounded independently, may lie further apart than either is off.
        is_right = distances[0] < 0.08 and distances[1] < 0.08 * 2**0.5
        assert is_right, f"{key} is wrong by {distances} at {tokens} tokens"

    times = workload.graphed_microseconds(runs, batches)
    fastest = {key[0]: key for key in sorted(times, key=times.get, reverse=True)}
    per_expert = (3 if shape.activation.gated else 2) * shape.hidden * shape.inner
    bits = {"mxfp4": 4.25, "nvfp4": 4.5}.get(shape.format, 8)
    active = statistics.mean(len(ids.unique()) for ids in local)
    return {
        "tokens": tokens,
        "zipf": zipf,
        "bytes": active * per_expert * bits / 8 + 4 * tokens * shape.hidden,
        "operations": 2 * per_expert * statistics.mean(map(len, local)),
        "us": {name: times[key] for name, key in fastest.items()},
        "scratch": {
            name: scratch_bytes(shape, runs[key], busiest) for name, key in fastest.items()
        },
    }


def measure_shape(name, all_ready, gpu):
    """Shapes are set up side by side, and then have the GPU to themselves in turn."""
    try:
        shape = SHAPES[name]
        weights, layers = compiled_layers(shape)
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
    parser.add_argument("--groups", nargs="+", choices=workload.GROUPS, default=["block"])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, help="in place of whole groups")
    parser.add_argument("--held-out", action="store_true", help="add the shapes not tuned on")
    options = parser.parse_args()
    sets = [
        some for each in options.groups for some in workload.GROUPS[each][: 1 + options.held_out]
    ]
    names = options.shapes or [name for some in sets for name in some]

    wheels.folder()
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
