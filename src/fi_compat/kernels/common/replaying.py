"""Works out a call's launches once, and repeats them on other tensors of the same kind.

Choosing a kernel's arguments, and Triton's search for its compiled form, take the host several
times as long as the launch does. So a path is run once on stand-ins, and its launches are recorded.
The stand-ins are made from the recording's key alone, so it can depend on nothing else.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from fi_compat.errors import InputError
from fi_compat.kernels.common import addresses, language, out_of_memory
from fi_compat.kernels.common.operands import Operands
from fi_compat.kernels.common.scratch import CACHE_LINE, Scratch
from fi_compat.spec import LayerSpec, round_up
from fi_compat.spec.gpus import Gpu
from fi_compat.tensors import may_overlap

Config = TypeVar("Config")
Launcher = Callable[[Operands, Scratch, Config], None]
Outline = tuple[int, torch.dtype, Sequence[int], Sequence[int], int]
"""Of a tensor: its bytes past the alignment, and its type, shape, strides and device's index."""

_ALIGNMENT = 16
"""Triton compiles another kernel for an address that is no multiple of this."""
_MOST_KEPT = 1024
"""Each length of batch has a recording of its own, of a few kilobytes."""


class Recording:
    def __init__(
        self,
        launch: Launcher[Config],
        config: Config,
        in_place: bool,
        outlines: Sequence[Outline | None],
        device: torch.device,
    ) -> None:
        self._scratch_bytes, self._device = 0, device
        given = Operands.from_flat(
            [each and addresses.stand_in(place, *each[:-1]) for place, each in enumerate(outlines)]
        )

        def allocate(size: int) -> Tensor:
            start = round_up(self._scratch_bytes, CACHE_LINE)
            self._scratch_bytes = start + size
            return addresses.stand_in(len(outlines), start, torch.uint8, (size,), (1,))

        with language.rehearsing() as launches:
            launch(given, Scratch(allocate, None if in_place else given.out), config)
        self._launches = [each.replayable(device) for each in launches]

    def replay(self, starts: Sequence[int]) -> None:
        """`starts` has each operand's address, rounded down to the alignment."""
        scratch = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
        starts, stream = (*starts, scratch.data_ptr()), language.current_stream(self._device)
        for launch in self._launches:
            launch(starts, stream)


class Recordings:
    def __init__(self) -> None:
        self._kept: dict[object, Recording] = {}

    def run(self, launch: Launcher[Config], given: Operands, config: Config) -> None:
        """The same `config` must always come with the same kind of `launch`."""
        flat, in_place = given.flat(), may_overlap(given.out, given.batch.x)
        firsts = [0 if each is None else each.data_ptr() for each in flat]
        outlines: list[Outline | None] = [
            None
            if each is None
            else (first % _ALIGNMENT, each.dtype, each.shape, each.stride(), each.get_device())
            for each, first in zip(flat, firsts, strict=True)
        ]
        key = config, in_place, *outlines
        try:
            recording = self._kept.get(key)
            if recording is None:
                recording = Recording(launch, config, in_place, outlines, _one_device(given))
                if len(self._kept) >= _MOST_KEPT:
                    self._kept.clear()
                self._kept[key] = recording
            recording.replay([first & -_ALIGNMENT for first in firsts])
        except RuntimeError:
            with out_of_memory.as_out_of_memory_error():
                raise


@functools.cache
def shared_by(spec: LayerSpec, gpu: Gpu) -> Recordings:
    """A model's layers are alike, so only the first pays for a length of batch that is new."""
    return Recordings()


def _one_device(given: Operands) -> torch.device:
    """A replay hands over bare addresses, which nothing would check."""
    device = given.out.device
    for each in given.flat():
        if each is not None and each.device != device:
            raise InputError(
                f"One of this layer's tensors is on {each.device}, and the batch is on {device}. "
                "Move the weights and the router back there, or prepare the layer again."
            )
    return device
