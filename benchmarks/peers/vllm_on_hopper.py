"""The names that vLLM's Triton kernel takes from the rest of vLLM, as they are on Hopper."""

from typing import Any  # noqa: F401

import torch
import triton
import triton.language as tl  # noqa: F401


class current_platform:
    is_cuda = staticmethod(lambda: True)
    is_rocm = staticmethod(lambda: False)
    is_device_capability_family = staticmethod(lambda family: family == 90)


class envs:
    VLLM_BATCH_INVARIANT = False


def enable_swap_ab(rows, columns):
    return rows < 64 and columns >= 64


def resolve_moe_use_td():
    return False


def warn_if_moe_use_td_ineffective(*args, **kwargs):
    pass


def set_triton_allocator(device):
    triton.set_allocator(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
