"""What our router costs beside FlashInfer's own, on Hopper.

python -m benchmarks.routing [VERSION]

It runs the release's routing kernels, optimised as in a release, through the rig. The two ways
differ only in routing, so the difference between whole calls under a CUDA graph is its cost. The
GEMMs are stand-ins, so the rank holds four tiny experts, and the calls' own times mean little.
"""

import sys
import warnings

import torch

import fi_compat as fc
from benchmarks import workload
from tests.rig import seams

TOKENS = (1, 16, 64, 1024, 8192)
HIDDEN, REPLAYS = 128, 75
ROUTINGS = "native", "external"


def routers():
    def bias(experts):
        return 0.1 * torch.randn(experts)

    return {
        "DeepSeek-V3": (256, fc.SigmoidRouter(8, bias(256), 8, 4, 2.5)),
        "Kimi-K2": (384, fc.SigmoidRouter(8, bias(384), scale=2.827)),
        "Qwen3-Next": (512, fc.SoftmaxRouter(10)),
    }


def caller(layer, tokens):
    scale = torch.ones(HIDDEN // 128, tokens).T
    return lambda x, logits: fc.fp8_moe(x, layer, router_logits=logits, x_scale=scale)


def main(version="0.7.8"):
    seams.install(version, "hopper", for_timing=True)
    warnings.simplefilter("ignore", fc.FiCompatWarning)
    torch.manual_seed(0)
    print(
        f"{torch.cuda.get_device_name()}, FlashInfer {version}: native + the further cost of ours"
    )
    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    with torch.device("cuda"):
        for name, (experts, router) in routers().items():
            shape = workload.Shape(experts, 4, router.top_k, HIDDEN, 128)
            weights = workload.random_weights(shape)
            ways = {r: fc.prepare(weights, router, "trtllm", routing=r) for r in ROUTINGS}
            cells = []
            for tokens in TOKENS:
                batches = workload.random_batches(shape, tokens)
                batches = [(x.to(torch.float8_e4m3fn), logits) for x, logits in batches]
                calls = {routing: caller(layer, tokens) for routing, layer in ways.items()}
                native, ours = workload.graphed_microseconds(calls, batches, REPLAYS).values()
                cells.append(f"{native:.1f} {ours - native:+.1f}")
            print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
