"""Gives FlashInfer's route map the spare element that its first GEMM reads.

The launcher allocates the map through PyTorch, so a dispatch mode can lengthen it. That costs host
time, and is done only where the map could end with the GPU's mapped memory.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from fi_compat.versions.trtllm.tiles import Work

_EMPTY = torch.ops.aten.empty.memory_format


class _SpareElements(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Backs each new int32 vector with one more element than it shows."""

    def __torch_dispatch__(
        self,
        operation: Callable[..., Tensor],
        types: object,
        arguments: Sequence[Sequence[int]] = (),
        options: Mapping[str, object] | None = None,
    ) -> Tensor:
        options = options or {}
        if operation is _EMPTY and options.get("dtype") is torch.int32 and len(arguments[0]) == 1:
            (length,) = arguments[0]
            longer: Tensor = operation([length + 1], **options)
            return longer.resize_(length)
        return operation(*arguments, **options)


def lengthened(is_needed: bool = True) -> contextlib.AbstractContextManager[object]:
    return _SpareElements() if is_needed else contextlib.nullcontext()  # type: ignore[no-untyped-call]


def may_end_a_page(work: Work, tiles: Iterable[int]) -> bool:
    """Can the map, at one of these tile sizes, fill its allocation to the last byte?"""
    alignment = _alignment()
    return any(4 * tile * work.most_tiles(work.experts, tile) % alignment == 0 for tile in tiles)


@functools.cache
def _alignment() -> int:
    """PyTorch's own allocator hands out multiples of 512 bytes. CUDA promises 256."""
    is_own = not torch.cuda.is_available() or torch.cuda.memory.get_allocator_backend() == "native"
    return 512 if is_own else 256
