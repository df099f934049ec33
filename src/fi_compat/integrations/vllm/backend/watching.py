"""Tensors that tell their owner before anyone uses their memory, also through a view.

They stay ordinary tensors with memory of their own, since vLLM saves, discards and receives weights
by address.
"""

# ruff: noqa: SLF001

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

_PROPERTIES = (
    *("shape", "ndim", "dtype", "itemsize", "nbytes", "layout", "device", "is_cpu", "is_cuda"),
    *("is_meta", "is_sparse", "requires_grad", "is_leaf", "grad", "grad_fn", "data"),
)
_METHODS = (
    *("size", "dim", "numel", "nelement", "element_size", "is_floating_point", "__len__"),
    *("is_contiguous", "get_device", "detach", "untyped_storage"),
)
# These use no value, and so work while vLLM sleeps. Asking for strides or an address counts as a
# use: that is how a direct reload begins, before it writes to the bare memory.
_HARMLESS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(Tensor, name) for name in _METHODS),
}
_COPIES = Tensor.copy_, Tensor.__setitem__


class Owner(Protocol):
    def lend(self) -> None:
        """One of its tensors is about to be read or written."""

    def before_a_copy(self) -> None:
        """Other values are about to be copied into one."""


class Watched(Tensor):
    _owner: Owner
    _unwatched: type[Tensor] = Tensor

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        watched = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Watched)]
        with torch._C.DisableTorchFunctionSubclass():
            if function in _COPIES and isinstance(args[0], Watched) and not _is_idle(args):
                args[0]._owner.before_a_copy()
            if function not in _HARMLESS:
                for each in watched:
                    each._owner.lend()
            result = function(*args, **(kwargs or {}))
            return tree_map_only(Tensor, functools.partial(_watched_if_a_view, watched), result)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy has no owner."""
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        copy = self.clone()
        return torch.nn.Parameter(copy, False) if isinstance(self, torch.nn.Parameter) else copy


def _is_idle(args: Sequence[object]) -> bool:
    """A layerwise reload ends by copying each parameter onto itself."""
    target, source = args[0], args[-1]
    return isinstance(target, Tensor) and isinstance(source, Tensor) and target.is_set_to(source)


def _watched_if_a_view(watched: Sequence[Watched], result: Tensor) -> Tensor:
    for each in () if isinstance(result, Watched) else watched:
        if torch._C._is_alias_of(result, each):  # type: ignore[attr-defined]
            view = result.as_subclass(Watched)
            view._owner = each._owner
            return view
    return result


def watch(parameter: Tensor, owner: Owner) -> None:
    """It keeps its identity and its attributes, which vLLM's loaders rely on."""
    parameter.__class__ = _subclass_of(type(parameter))
    vars(parameter)["_owner"] = owner


@functools.cache
def _subclass_of(kind: type[Tensor]) -> type[Tensor]:
    return type(kind.__name__, (Watched, kind), {"_unwatched": kind})


@contextlib.contextmanager
def paused(tensor: Watched) -> Iterator[None]:
    """For one who has told the owner, and so need not pay for it at each operation."""
    kind = type(tensor)
    tensor.__class__ = kind._unwatched  # type: ignore[assignment]
    try:
        yield
    finally:
        tensor.__class__ = kind
