"""Host time of fp8_moe and of the drop-in, beside FlashInfer's own call on the same input.

python -m benchmarks.overhead [VERSION] [launcher|hopper]

It runs the release's real Python and C++ through the rig. At the launcher level, launches cost
nothing, which makes the direct call quicker and our share of it larger than on a GPU.
"""

import os
import statistics
import sys
import time

import torch

import fi_compat as fc
from fi_compat import fused_moe
from tests.rig import seams
from tests.support import cases
from tests.support.flashinfer_calls import call_for

# Short turns tend to cost us more, probably as our code leaves the CPU's caches between them.
TURNS, CALLS = (5, 50), 5000


def main(version="0.7.8", level="launcher"):
    rig = seams.install(version, level)
    import flashinfer.fused_moe

    call = call_for(cases.QWEN3.but("bf16-logits", tokens=1), rig.device)
    given = call.arguments
    os.environ["FI_COMPAT_SELF_CHECK"] = str(int(rig.computes))
    layer = fc.prepare(call.stored.weights(), fc.SoftmaxRouter(8), "trtllm")
    x, scale, logits = (
        given["hidden_states"],
        given["hidden_states_scale"].T,
        given["routing_logits"],
    )
    runs = {
        "direct": lambda: flashinfer.fused_moe.trtllm_fp8_block_scale_moe(**given),
        "fp8_moe": lambda: fc.fp8_moe(x, layer, router_logits=logits, x_scale=scale),
        "drop-in": lambda: fused_moe.trtllm_fp8_block_scale_moe(**given),
    }
    for turn in TURNS:
        print(f"In turns of {turn} calls:")
        times = medians(runs, turn, rig.device)
        for name, own in times.items():
            extra = own - times["direct"]
            print(f"  {name:8} {own:6.1f} us  {extra:+5.1f} us  {extra / times['direct']:+.1%}")


@torch.inference_mode()
def medians(runs, turn, device, calls=CALLS):
    """Microseconds per call. The runs take turns, so that drift falls on all alike."""
    times = {name: [] for name in runs}
    for _ in range(calls // turn):
        for name, run in runs.items():
            if device == "cuda":
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(turn):
                run()
            times[name].append((time.perf_counter() - start) / turn * 1e6)
    return {name: statistics.median(samples) for name, samples in times.items()}


if __name__ == "__main__":
    main(*sys.argv[1:])
