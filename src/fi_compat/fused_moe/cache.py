"""The layers that drop-in calls have planned, for as long as their weights live."""

import weakref
from typing import Any, Protocol

from torch import Tensor

from fi_compat import failures
from fi_compat.layer.executor import Executor
from fi_compat.tensors import is_capturing


class Planned(Protocol):
    executor: Executor | None

    def expire(self) -> None: ...


by_address: dict[int, list[tuple[object, Any]]] = {}
"""Each key with its `Planned` layer. Comparing a key costs less than hashing it."""
refusals: dict[object, str] = {}
"""Under rebind() a refused layer is called again and again, and must not be planned each time."""


def keep(weights: Tensor, key: object, layer: Planned) -> None:
    """A layer made during graph capture is unchecked, and its constants are not yet filled."""
    if not is_capturing(weights.device):
        by_address.setdefault(weights.data_ptr(), []).append((key, layer))
        weakref.finalize(weights.untyped_storage(), by_address.pop, weights.data_ptr(), None)


def executors_of(weights: Tensor) -> list[Executor]:
    """What the calls so far with these first weights run on."""
    found = (layer.executor for _, layer in by_address.get(weights.data_ptr(), ()))
    return [each for each in found if each is not None]


def replan() -> None:
    """Have each layer planned and self-checked again at its next call outside a graph's capture.

    Results are right without this, and graphs that are already captured stay right.
    """
    refusals.clear()
    failures.forget()
    for at_address in list(by_address.values()):
        for _, layer in at_address:
            layer.expire()
