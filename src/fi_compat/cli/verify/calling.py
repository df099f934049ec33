"""Makes a trial's call in the way that its twist prescribes, and times it."""

import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor

from fi_compat.cli.verify.trials import PADDING, Trial, Twist
from fi_compat.tensors import Batch

Call = Callable[[Batch], Tensor]

_MOST_REPEATS, _TIMING_SECONDS = 30, 0.2


def outcome(call: Call, trial: Trial) -> tuple[Tensor, float | None]:
    """Return the calls' results, joined, and for a timed trial the seconds that one takes."""
    batches = [trial.pool.take(tokens) for tokens in trial.tokens]
    results = torch.cat([_twisted(call, batch, trial.twist) for batch in batches])
    return results, _seconds(call, batches[0]) if trial.twist == "timed" else None


def _twisted(call: Call, batch: Batch, twist: Twist) -> Tensor:
    match twist:
        case "strided":
            return call(_each(batch, lambda values: values.T.contiguous().T))
        case "padded":
            padded = _each(batch, lambda values: torch.cat([values, torch.nan * values[:PADDING]]))
            return call(padded)[:-PADDING]
        case "graph":
            return _replayed(call, batch)
    return call(batch)


def _each(batch: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    assert batch.logits is not None
    return batch._replace(x=change(batch.x), logits=change(batch.logits))


def _seconds(call: Call, batch: Batch) -> float:
    """The median from the start of a call to its end on the device."""
    wait: Callable[[], None] = torch.cuda.synchronize if batch.x.is_cuda else lambda: None
    times: list[float] = []
    wait()
    while len(times) < (_MOST_REPEATS if batch.x.is_cuda else 1) and sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        call(batch)
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def _replayed(call: Call, batch: Batch) -> Tensor:
    """Capture on the tokens in reverse, so that a graph that keeps its first input is wrong."""
    inputs = _each(batch, lambda values: values.flip(0))
    call(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(inputs)
    for target, values in zip(inputs, batch, strict=True):
        if target is not None and values is not None:
            target.copy_(values)
    graph.replay()
    torch.cuda.synchronize()
    return result.clone()
