"""What our router costs beside FlashInfer's own, on Hopper.

python -m benchmarks.routing [VERSION]

It runs the release's routing kernels, optimised as in a release, through the rig. The two ways
differ only in routing, so the difference between whole calls under a CUDA graph is its cost. The
GEMMs are stand-ins, so the rank holds four tiny experts, and the calls' own times mean little.
"""

import statistics
import sys
import warnings

import torch

import fi_compat as fc
from benchmarks import workload
from tests.rig import seams

TOKENS = (1, 16, 64, 1024, 8192)
HIDDEN, TURNS = 128, 5


def routers():
    def bias(experts):
        return 0.1 * torch.randn(experts)

    return {
        "DeepSeek-V3": (256, fc.SigmoidRouter(8, bias(256), 8, 4, 2.5)),
        "Kimi-K2": (384, fc.SigmoidRouter(8, bias(384), scale=2.827)),
        "Qwen3-Next": (512, fc.SoftmaxRouter(10)),
    }


def microseconds(layer, batches):
    scale = torch.ones(HIDDEN // 128, len(batches[0][0])).T

    def call(x, logits):
        return fc.fp8_moe(x, layer, router_logits=logits, x_scale=scale)

    return workload.graphed_microseconds(call, batches)


def main(version="0.7.8"):
    seams.install(version, "hopper", for_timing=True)
    warnings.simplefilter("ignore", fc.FiCompatWarning)
    torch.manual_seed(0)
    print(
        f"{torch.cuda.get_device_name()}, FlashInfer {version}: native + the further cost of ours"
    )
    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    with torch.device("cuda"):
        few = workload.random_weights(4, HIDDEN, 128)
        tensors = few.gate_up, few.gate_up_scale, few.down, few.down_scale
        for name, (experts, router) in routers().items():
            weights = fc.BlockFp8Weights(*tensors, num_experts=experts)
            ways = [
                fc.prepare(weights, router, "trtllm", routing=r) for r in ("native", "external")
            ]
            cells = []
            for tokens in TOKENS:
                batches = workload.random_batches(tokens, experts, HIDDEN)
                batches = [(x.to(torch.float8_e4m3fn), logits) for x, logits in batches]
                turns = [[microseconds(way, batches) for way in ways] for _ in range(TURNS)]
                native, ours = map(statistics.median, zip(*turns, strict=True))
                cells.append(f"{native:.1f} {ours - native:+.1f}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
