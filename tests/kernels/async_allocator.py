"""Captures and replays each path, for a process whose allocator is cudaMallocAsync."""

import torch

from tests.support import cases, graphs

CASES = [
    *(cases.SMALL.but(tokens=tokens) for tokens in (1, 300)),
    *(cases.SMALL.but(tokens=300, format=format) for format in ("per-channel", "mxfp4")),
]

if __name__ == "__main__":
    assert torch.cuda.get_allocator_backend() == "cudaMallocAsync"
    for case in CASES:
        print(case, flush=True)
        graphs.check_replay(case, backend="triton", self_check=False)
