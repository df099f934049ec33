"""What the default remedies cost on Hopper, beside the same call with the defect left in.

python -m benchmarks.remedies [VERSION]

It runs the release's routing kernels, optimised as in a release, through the rig. The GEMMs are
stand-ins on tiny experts, so only the differences mean anything. 0.5.2 needs every remedy here.
"""

import contextlib
import dataclasses
import sys
import warnings
from unittest import mock

import torch

import fi_compat as fc
from benchmarks import overhead, workload
from fi_compat.backends.trtllm import triton_repair
from fi_compat.backends.trtllm.staging import Staged
from fi_compat.versions.trtllm import pre_routing
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.rig import seams
from tests.support import problems

TOKENS = (1, 16, 64, 1024)
SIZE, REPLAYS = 128, 41


def without(*names):
    forgotten = {n: dataclasses.replace(DEFECTS[n], spoils=lambda call: False) for n in names}
    return mock.patch.dict(DEFECTS, forgotten)


def with_spare_columns():
    """Leaves the way in two calls."""
    return mock.patch.object(pre_routing, "_all_local", lambda setup, spec: setup)


def prepared(experts, router, patch=None, **options):
    format, hidden = ("static", 512) if router.weight_on_input else ("block", SIZE)
    weights = problems.experts(experts, hidden, SIZE, format, "cuda").weights()
    with patch or contextlib.nullcontext():
        return fc.prepare(weights, router, "trtllm", self_check=False, **options)


def compare(name, experts, router, dtype, patch=None):
    """Print the microseconds that the default adds to FlashInfer's routing, under a graph."""
    ways = {
        "native": prepared(experts, router, routing="native"),
        "ours": prepared(experts, router, patch),
    }
    calls = {
        way: lambda x, logits, layer=layer: fc.fp8_moe(x, layer, router_logits=logits)
        for way, layer in ways.items()
    }
    shape = workload.Shape(
        experts, experts, router.top_k, 512 if router.weight_on_input else SIZE, 0
    )
    cells = []
    for tokens in TOKENS:
        batches = workload.random_batches(shape, tokens)
        batches = [(x.cuda(), logits.to("cuda", dtype)) for x, logits in batches]
        native, ours = workload.graphed_microseconds(calls, batches, REPLAYS).values()
        cells.append(f"{ours - native:+.1f}")
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def left_out():
    """The kernel that adds Qwen3-Next's lost choices, at that model's width."""
    weights = workload.random_weights(workload.SHAPES["Qwen3-Next"])
    layer = fc.prepare(weights, fc.SoftmaxRouter(10), "trtllm", self_check=False)
    spec = layer._executor.runner._from_logits._add_left_out._as_loaded

    def adding(rows):
        def add(x, logits):
            choices = torch.zeros(len(x), 2, dtype=torch.int32)
            choices[:rows, 0] = 400 << 16 | 0x3D00
            staged = Staged(x.to(torch.float8_e4m3fn), torch.ones(16, len(x)), (), left_out=choices)
            if rows:
                triton_repair.add_left_out(spec, layer._tensors, staged, x)

        return add

    batches = workload.random_batches(workload.SHAPES["Qwen3-Next"], 1024)
    times = workload.graphed_microseconds({n: adding(n) for n in (0, 1, 100)}, batches)
    print(
        ", ".join(f"{n} of 1024 tokens lose a choice: {times[n] - times[0]:+.0f}" for n in (1, 100))
    )


def host_time():
    router, hang, fault = fc.SoftmaxRouter(8), "static-tile-64-hangs", "route-map-overread"
    layers = {
        "neither": prepared(128, router, without(hang, fault)),
        "tactics vetted": prepared(128, router, without(fault)),
        "and the route map": prepared(128, router),
    }
    for tokens in (1, 2):  # Two tokens' map fills its allocation.
        x, logits = (
            torch.randn(tokens, n, dtype=torch.bfloat16, device="cuda") for n in (SIZE, 128)
        )
        runs = {
            name: lambda layer=layer, x=x, logits=logits: fc.fp8_moe(x, layer, router_logits=logits)
            for name, layer in layers.items()
        }
        times = overhead.medians(runs, 5, "cuda", calls=300)
        print(f"Host, {tokens} tokens:", ", ".join(f"{n} {t:.0f}" for n, t in times.items()))


def main(version="0.5.2"):
    seams.install(version, "hopper", for_timing=True)
    warnings.simplefilter("ignore", fc.FiCompatWarning)
    print(f"{torch.cuda.get_device_name()}, FlashInfer {version}, in microseconds")
    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    compare("Qwen3, fp32 logits", 128, fc.SoftmaxRouter(8), torch.float32)
    compare("Qwen3-Next, one call", 512, fc.SoftmaxRouter(10), torch.bfloat16)
    compare(
        "Qwen3-Next, two calls", 512, fc.SoftmaxRouter(10), torch.bfloat16, with_spare_columns()
    )
    compare("Llama 4 Maverick", 128, fc.Llama4Router(), torch.bfloat16)
    with torch.device("cuda"):
        left_out()
    host_time()


if __name__ == "__main__":
    main(*sys.argv[1:])
