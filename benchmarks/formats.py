"""The Triton backend's microscaled formats beside block FP8 of the same shape.

python -m benchmarks.formats [SHAPE...]
"""

import sys

import torch

import fi_compat as fc
from benchmarks import workload

TOKENS = 1, 2, 4, 8, 16, 32, 64, 1024, 8192


def layers(shape):
    """The codes are random bytes, and the scales small and all alike."""
    block = workload.random_weights(shape)
    matrices = block.gate_up, block.down

    def tensors(per_byte, group, scale_bits, scale_type=torch.uint8):
        for each in matrices:
            yield each if per_byte == 1 else each.view(torch.uint8)[..., ::2].contiguous()
            size = *each.shape[:2], each.shape[2] // group
            yield torch.full(size, scale_bits, dtype=torch.uint8).view(scale_type)

    small, whole = torch.tensor(0.01), {"num_experts": shape.experts}
    weights = {
        "block FP8": block,
        "MXFP4": fc.Mxfp4Weights(*tensors(2, 32, 120), **whole),
        "NVFP4": fc.Nvfp4Weights(*tensors(2, 16, 0x38, torch.float8_e4m3fn), small, small, **whole),
        "MXFP8": fc.Mxfp8Weights(*tensors(1, 32, 115), **whole),
    }
    return {name: workload.Ours(shape, each) for name, each in weights.items()}


def main(*names):
    torch.set_default_device("cuda")
    print(f"{torch.cuda.get_device_name()}, microseconds")
    print(f"| Tokens | {' | '.join(map(str, TOKENS))} |")
    for name in names or workload.SHAPES:
        shape = workload.SHAPES[name]
        by_format = layers(shape)
        columns = [
            workload.graphed_microseconds(by_format, workload.random_batches(shape, tokens))
            for tokens in TOKENS
        ]
        for format in by_format:
            row = " | ".join(f"{column[format]:.1f}" for column in columns)
            print(f"| {name}, {format} | {row} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
