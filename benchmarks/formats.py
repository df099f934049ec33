"""The Triton backend's microscaled formats beside block FP8 of the same shape.

python -m benchmarks.formats [SHAPE...]
"""

import sys

import torch

import fi_compat as fc
from benchmarks import workload

TOKENS = (1, 4, 16, 64, 1024, 8192)


def layers(experts, top_k, hidden, inner):
    """The codes are random bytes, and the scales small and all alike."""
    block = workload.random_weights(experts, hidden, inner)
    matrices = block.gate_up, block.down

    def tensors(per_byte, group, scale_bits, scale_type=torch.uint8):
        for each in matrices:
            yield each if per_byte == 1 else each.view(torch.uint8)[..., ::2].contiguous()
            shape = *each.shape[:2], each.shape[2] // group
            yield torch.full(shape, scale_bits, dtype=torch.uint8).view(scale_type)

    small = torch.tensor(0.01)
    weights = {
        "block FP8": block,
        "NVFP4": fc.Nvfp4Weights(*tensors(2, 16, 0x38, torch.float8_e4m3fn), small, small),
        "MXFP4": fc.Mxfp4Weights(*tensors(2, 32, 120)),
        "MXFP8": fc.Mxfp8Weights(*tensors(1, 32, 115)),
    }
    router = fc.SoftmaxRouter(top_k)
    return {name: fc.prepare(w, router, "triton", self_check=False) for name, w in weights.items()}


def row(layer, batches):
    def call(x, logits):
        return fc.fp8_moe(x, layer, router_logits=logits)

    return " | ".join(f"{workload.graphed_microseconds(call, each):.0f}" for each in batches)


def main(*names):
    torch.manual_seed(0)
    print(f"{torch.cuda.get_device_name()}, microseconds")
    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    for name in names or workload.SHAPES:
        experts, _, hidden, _ = shape = workload.SHAPES[name]
        with torch.device("cuda"):
            batches = [workload.random_batches(tokens, experts, hidden) for tokens in TOKENS]
            for format, layer in layers(*shape).items():
                print(f"| {name}, {format} | {row(layer, batches)} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
