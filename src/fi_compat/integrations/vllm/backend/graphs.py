"""Lets a layer act before each replay of a CUDA graph that holds it. A replay runs no Python."""

import functools
from collections.abc import Callable

import torch

from fi_compat.tensors import is_capturing

_STEPS = "_fi_compat_steps"
_of_this_capture: dict[Callable[[], None], None] = {}


def before_each_replay(step: Callable[[], None], device: torch.device) -> None:
    """Of the graph that is being captured, if any is."""
    if is_capturing(device):
        _of_this_capture[step] = None


@functools.cache
def install() -> None:
    """vLLM replays from several places, and some models do so themselves. All come through here."""
    graphs = torch.cuda.CUDAGraph
    capture_end, replay = graphs.capture_end, graphs.replay

    @functools.wraps(capture_end)
    def end_and_remember(graph: torch.cuda.CUDAGraph) -> None:
        vars(graph)[_STEPS] = tuple(_of_this_capture)
        _of_this_capture.clear()
        capture_end(graph)

    @functools.wraps(replay)
    def step_and_replay(graph: torch.cuda.CUDAGraph) -> None:
        for step in vars(graph).get(_STEPS, ()):
            step()
        replay(graph)

    graphs.capture_end = end_and_remember  # type: ignore[method-assign,assignment]
    graphs.replay = step_and_replay  # type: ignore[method-assign,assignment]
