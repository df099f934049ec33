"""Tensors that show a module's weights in a layout in which they are not kept.

Loaders and trainers change weights by writing into what `named_parameters()` or `state_dict()`
gave them. A window passes each such write on, also through views, for the experts that it touches.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from fi_compat.errors import UnsupportedError


class Source(Protocol):
    """One tensor, read and written by ranges of its first dimension."""

    @property
    def version(self) -> int:
        """Changes whenever the values do."""

    def read(self, rows: slice) -> Tensor:
        """The result is contiguous, on any device, and must not be written to."""

    def write(self, rows: slice, values: Tensor) -> None: ...


@dataclasses.dataclass
class _Whole:
    """What a window and its views share."""

    source: Source
    memory: Tensor
    """On the meta device for a window that keeps no values."""
    device: torch.device
    version: int

    def refresh(self) -> None:
        if not self.memory.is_meta and self.version != self.source.version:
            self._keep(slice(None), self.source.read(slice(None)))

    def read(self, rows: slice) -> Tensor:
        if self.memory.is_meta:
            return self.source.read(rows).to(self.device)
        return (self.memory if self.memory.ndim else self.memory[None])[rows]

    def write(self, rows: slice, values: Tensor) -> None:
        self.source.write(rows, values)
        if not self.memory.is_meta:
            self._keep(rows, values)

    def _keep(self, rows: slice, values: Tensor) -> None:
        with torch.inference_mode():
            self.read(rows).copy_(values)
        self.version = self.source.version

    @property
    def row_bytes(self) -> int:
        return self.memory.shape[1:].numel() * self.memory.itemsize


def onto(source: Source, like: Tensor, device: torch.device) -> "Window":
    """A window that takes no memory: each use reads from the source."""
    outline = torch.empty(like.shape, dtype=like.dtype, device="meta")
    return Window(_Whole(source, outline, device, source.version), outline)


def filled(source: Source, values: Tensor) -> "Window":
    """A window with memory of its own, for code that saves tensors by their address."""
    return Window(_Whole(source, values, values.device, source.version), values)


def memory_of(window: "Window") -> Tensor:
    """The plain tensor behind a filled window. A write to it is not passed on."""
    return window.part


def parameter(source: Source, like: Tensor, device: torch.device, trainable: bool) -> nn.Parameter:
    return nn.Parameter(onto(source, like, device), trainable)


class Window(Tensor):
    whole: _Whole
    part: Tensor
    """The part of the whole's memory that this window shows."""

    def __new__(cls, whole: _Whole, view: Tensor) -> "Window":
        with torch.inference_mode(False):  # A view of an ordinary tensor must be ordinary too.
            if view.is_meta:
                window = Tensor._make_wrapper_subclass(
                    cls, view.shape, view.stride(), view.storage_offset(),
                    dtype=view.dtype, device=whole.device,
                )  # fmt: skip
            else:
                window = Tensor._make_subclass(cls, _over(view, view, int(view.storage_offset())))
        window.whole, window.part = whole, view
        return window

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        with torch._C.DisableTorchFunctionSubclass():
            for window in _windows((args, kwargs)):
                window.whole.refresh()
            return function(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: object, args: Sequence[Any], kwargs: Mapping[str, Any] | None
    ) -> object:
        kwargs = kwargs or {}
        # Inference mode sends operators such as `to` whole, and they may or may not give a view.
        if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        if torch.Tag.inplace_view in operator.tags:
            raise UnsupportedError(
                f"{operator} would change the shape of weights that fi_compat holds. "
                "Apply it to a .clone()."
            )
        if operator.is_view:
            views = operator(args[0].part, *args[1:], **kwargs)
            return tree_map_only(Tensor, lambda view: Window(args[0].whole, view), views)
        return _run_on_values(operator, args, kwargs)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if values.shape != self.shape:
            raise UnsupportedError(
                f"Weights that fi_compat holds have shape {list(self.shape)}, and cannot take "
                f"{list(values.shape)}. Build a new module for another shape."
            )
        self.detach().copy_(values.detach())

    def numpy(self, *, force: bool = False) -> Any:
        array = self.detach().clone().numpy(force=force)
        array.flags.writeable = False  # A write to it would be lost.
        return array

    def tolist(self) -> Any:
        return self.detach().clone().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.detach().clone())

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A parameter stays tied to its copied module. Anything else becomes a plain tensor."""
        if isinstance(self, nn.Parameter):
            return parameter, (self.whole.source, self.part, self.device, self.requires_grad)
        return self.detach().clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        if not isinstance(self, nn.Parameter):
            return self.detach().clone()
        source = copy.deepcopy(self.whole.source, memo)
        return parameter(source, self.part, self.device, self.requires_grad)


def _windows(arguments: object) -> list[Window]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Window)]


def _over(memory: Tensor, like: Tensor, offset: int) -> Tensor:
    """A tensor with the type, shape and strides of `like`, at `offset` in `memory`'s storage."""
    empty = torch.empty(0, dtype=like.dtype, device=memory.device)
    return empty.set_(memory.untyped_storage(), offset, like.shape, like.stride())


def _span(window: Window) -> tuple[int, int]:
    """Where its bytes start and end, counted from the start of the whole."""
    view, memory = window.part, window.whole.memory
    start = view.storage_offset() * view.itemsize - memory.storage_offset() * memory.itemsize
    last = sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
    return int(start), int(start + (last + 1) * view.itemsize)


def _is_collective(operator: Any) -> bool:
    """These fill their first argument, though their schemas do not say so, and finish later."""
    return bool(operator.namespace == "c10d" and operator._schema.name.endswith("_"))


def _wait_for(result: object) -> None:
    for each in tree_leaves(result):
        if isinstance(each, torch.ScriptObject) and (work := torch.distributed.Work.unbox(each)):
            work.wait()


def _written(
    operator: Any, args: Sequence[object], kwargs: Mapping[str, object]
) -> Iterator[Window]:
    if _is_collective(operator):
        yield from _windows(args[0])
    for place, formal in enumerate(operator._schema.arguments):
        if formal.alias_info is not None and formal.alias_info.is_write:
            yield from _windows(args[place] if place < len(args) else kwargs.get(formal.name))


def _run_on_values(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
    """Fetch the rows that the windows touch, run the operator, and pass on those that it wrote."""
    by_whole: dict[int, list[Window]] = {}
    for window in _windows((args, kwargs)):
        if window.numel():
            by_whole.setdefault(id(window.whole), []).append(window)
    written = {id(window.whole) for window in _written(operator, args, kwargs)}
    if written and operator._schema.name.startswith("c10d::recv"):
        # To wait here could hang two ranks that each post a receive before they send.
        raise UnsupportedError(
            "Weights that fi_compat holds cannot be the target of recv or irecv. Receive into a "
            "tensor of your own and copy_ it in, or use broadcast."
        )
    plain: dict[int, Tensor] = {}
    changed = []
    for key, windows in by_whole.items():
        whole, spans = windows[0].whole, [_span(each) for each in windows]
        size = whole.row_bytes
        rows = slice(min(spans)[0] // size, -(-max(end for _, end in spans) // size))
        count, only = rows.stop - rows.start, windows[0]
        is_covered = len(windows) == 1 and only.is_contiguous() and only.nbytes == count * size
        if operator is torch.ops.aten.copy_.default and only is args[0] and is_covered:
            block = whole.memory.new_empty((count, *whole.memory.shape[1:]), device=whole.device)
        else:
            block = whole.read(rows)
            block = block.clone() if key in written else block
        first = block.storage_offset() * block.itemsize - rows.start * size
        for window, (start, _) in zip(windows, spans, strict=True):
            plain[id(window)] = _over(block, window.part, int(first + start) // window.itemsize)
        if key in written:
            changed.append((whole, rows, block))

    def values_of(window: Window) -> Tensor:
        if not window.numel():
            return torch.empty(window.shape, dtype=window.dtype, device=window.device)
        return plain[id(window)]

    given, named = tree_map_only(Window, values_of, (args, kwargs))
    result = operator(*given, **named)
    if changed and _is_collective(operator):
        _wait_for(result)
    for whole, rows, block in changed:
        whole.write(rows, block)
    back = {id(plain[id(each)]): each for windows in by_whole.values() for each in windows}
    return tree_map_only(Tensor, lambda each: back.get(id(each), each), result)
