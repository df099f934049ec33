"""Times `cutlass_fused_moe` on Hopper: FlashInfer's own, autotuned, beside the same call rebound.

python -m benchmarks.cutlass [--flashinfer VERSION] [--shapes NAME...] [--formats NAME...]

With a version, FlashInfer is the rig's build of that release. Otherwise it is the installed one.
"""

import argparse
import functools
import inspect
import itertools
import multiprocessing
import statistics
import time
from concurrent.futures import ProcessPoolExecutor

import torch

import fi_compat as fc
from benchmarks import workload
from benchmarks.workload import TOKENS, Shape
from fi_compat.fused_moe import cache
from tests.rig import seams
from tests.support import cutlass_calls, oracle

QWEN3 = {
    "Qwen3-30B": Shape(128, 128, 8, 2048, 768),
    "Qwen3-Next EP2": Shape(512, 256, 10, 2048, 512),
    "Qwen3-Next EP8": Shape(512, 64, 10, 2048, 512),
}
SHAPES = QWEN3 | {
    "Mixtral TP2": Shape(8, 8, 2, 4096, 7168),
    "Llama 4 Scout TP4": Shape(16, 16, 1, 5120, 2048),
}
FORMATS = "block", "per-tensor"
_EAGER_CALLS, _EAGER_TURNS = 40, 7
_NEW_LENGTHS = range(65, 128)


@functools.cache
def functions(version):
    if version:
        seams.install(version, "cutlass")
    import flashinfer.fused_moe

    direct = flashinfer.fused_moe.cutlass_fused_moe
    fc.rebind()
    return {"direct": direct, "rebound": flashinfer.fused_moe.cutlass_fused_moe}


def call_for(shape, format):
    sizes, ranks = (shape.hidden, shape.inner), shape.experts // shape.local
    options = {"experts": shape.local, "top_k": shape.top_k, "ep": (ranks, ranks - 1)}
    return cutlass_calls.call_for(format, max(TOKENS), "cuda", sizes=sizes, **options)


def batches_of(call, tokens):
    """Several, so that a small batch's experts are not simply found in L2 again."""
    names = "input", "token_selected_experts", "token_final_scales"
    count = 16 if tokens <= 8 else 4 if tokens <= 1024 else 2
    starts = [number * tokens % max(TOKENS) for number in range(count)]
    return [({name: call.arguments[name][at : at + tokens] for name in names},) for at in starts]


def fill_caches(version, name, format, way, counts):
    """Block FP8 compiles a GEMM for each size of tile, which takes seconds."""
    call = call_for(SHAPES[name], format)
    for tokens in counts:
        call.through(functions(version)[way], **batches_of(call, tokens)[0][0])


def tune(call, direct):
    from flashinfer.autotuner import autotune

    has_buckets = "tuning_buckets" in inspect.signature(autotune).parameters
    with autotune(True, **({"tuning_buckets": TOKENS} if has_buckets else {})):
        call.through(direct)


def microseconds_in_a_row(run, batches):
    """For each call. The slower of the host and the GPU sets the pace."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for batch in batches:
        run(*batch)
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - start) / len(batches)


def eager_microseconds(runs, batch):
    samples = {way: [] for way in runs}
    for _, (way, run) in itertools.product(range(_EAGER_TURNS), runs.items()):
        samples[way].append(microseconds_in_a_row(run, [batch] * _EAGER_CALLS))
    return {way: statistics.median(each) for way, each in samples.items()}


def new_length_microseconds(runs, call):
    """No batch is as long as an earlier one. Only a model's first layer pays for that."""
    batches = [batches_of(call, tokens)[0] for tokens in _NEW_LENGTHS]
    return {way: microseconds_in_a_row(run, batches) for way, run in runs.items()}


def compared(times):
    direct, rebound = times["direct"], times["rebound"]
    return f"{direct:.0f} / {rebound:.0f} = {direct / rebound:.2f}"


def measure(version, name, format):
    """Print a line for each count of tokens, and return its ratios: under a graph, and eager."""
    call, ways = call_for(SHAPES[name], format), functions(version)
    tune(call, ways["direct"])
    runs = {way: lambda batch, f=f: call.through(f, **batch) for way, f in ways.items()}
    ratios = []
    for tokens in TOKENS:
        batches = batches_of(call, tokens)
        expected = call.expected(**batches[0][0])
        for run in runs.values():
            oracle.assert_right(run(*batches[0]), expected)
        times = {
            "graph": workload.graphed_microseconds(runs, batches),
            "eager": eager_microseconds(runs, batches[0]),
        }
        ratios.append({mode: each["direct"] / each["rebound"] for mode, each in times.items()})
        cells = " | ".join(f"{mode} {compared(each)}" for mode, each in times.items())
        print(f"{format} | {name} | {tokens} | {cells}", flush=True)
    print(f"{format} | {name} | new lengths | {compared(new_length_microseconds(runs, call))}")
    assert cache.executors_of(call.arguments["fc1_expert_weights"]), "it went on to FlashInfer"
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--flashinfer", metavar="VERSION")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(QWEN3))
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    version, layers = options.flashinfer, [*itertools.product(options.shapes, options.formats)]

    jobs = [(*layer, "rebound", TOKENS[:1]) for layer in layers]
    jobs += [(n, f, "direct", TOKENS[at::4]) for n, f in layers if f == "block" for at in range(4)]
    with ProcessPoolExecutor(None, multiprocessing.get_context("spawn")) as pool:
        for job in [pool.submit(fill_caches, version, *job) for job in jobs]:
            job.result()

    print(torch.cuda.get_device_name(), "in microseconds, direct / rebound")
    for format in options.formats:
        cells = [cell for name in options.shapes for cell in measure(version, name, format)]
        for mode in ("graph", "eager"):
            ratios = [cell[mode] for cell in cells]
            mean, least, most = statistics.geometric_mean(ratios), min(ratios), max(ratios)
            print(f"{format}, {mode}: geometric mean {mean:.2f}, from {least:.2f} to {most:.2f}")


if __name__ == "__main__":
    main()
