"""Measures the resident memory that loading one rank's share takes, mapped pages included.

python -m tests.checkpoints.peak (Linux; writes up to 1.2 GB at a time to a temporary folder)
"""

import ctypes
import re
import tempfile
from pathlib import Path

import torch

import fi_compat as fc
from tests.checkpoints import writing
from tests.support import oracle

QWEN3_30B, FOUR_OF_SCOUT = (128, 2048, 768), (4, 5120, 8192)
CASES = [
    (QWEN3_30B, "FP8", "separate", [{}, {"tp_size": 4}, {"tp_size": 8}, {"ep_size": 8}]),
    (QWEN3_30B, "bf16", "fused", [{}, {"tp_size": 4}, {"tp_size": 8, "ep_size": 4}]),
    (
        FOUR_OF_SCOUT,
        "bf16",
        "transposed",
        [{"tp_size": 8}, {"ep_size": 4}, {"tp_size": 8, "ep_size": 4}],
    ),
]


def write(folder, sizes, stored_as, layout):
    experts, hidden, inner = sizes
    shapes = (experts, 2 * inner, hidden), (experts, hidden, inner)
    if stored_as == "bf16":
        matrices = (torch.ones(shape, dtype=torch.bfloat16) for shape in shapes)
        return writing.save(folder, *writing.floats(*matrices, layout))
    tensors = []
    for shape in shapes:
        scales = torch.ones(experts, shape[1] // 128, shape[2] // 128)
        tensors += [torch.ones(shape, dtype=torch.uint8).view(oracle.FP8), scales]
    return writing.save(folder, *writing.quantized(fc.BlockFp8Weights(*tensors), "native", layout))


def _status(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(folder, **ranks):
    """Return the share's bytes, and by how many the process grew at its peak."""
    with (
        tempfile.TemporaryDirectory() as small
    ):  # Brings in the code, which is not the load's cost.
        fc.load_layer(write(Path(small), (2, 128, 128), "bf16", "fused"), 1)
    ctypes.CDLL(None).malloc_trim(0)  # Or the load could hide in memory that was freed earlier.
    Path("/proc/self/clear_refs").write_text("5")
    before = _status("VmRSS")
    weights, _, _ = fc.load_layer(folder, 1, **ranks)
    size = sum(each.nbytes for each in vars(weights).values() if torch.is_tensor(each))
    return size, _status("VmHWM") - before


def main():
    for *case, shares in CASES:
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), *case)
            for ranks in shares:
                size, peak = measure(folder, **ranks)
                print(*case, ranks, f"share {size / 1e6:.0f} MB, peak {peak / size:.2f} times that")


if __name__ == "__main__":
    main()
