"""Triton behind typed names, and the device helpers that every kernel file shares."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, TypeVar

import torch
import triton
import triton.language as tl
from triton.runtime import driver

from fi_compat.kernels.common import launchers, out_of_memory
from fi_compat.kernels.common.addresses import Relocatable
from fi_compat.numerics import fp8

if TYPE_CHECKING:
    # Kernel arguments exist only inside Triton's compiler, where mypy has nothing to check.
    Value: TypeAlias = Any
    constexpr: TypeAlias = Any
    int64: TypeAlias = Any
else:
    Value, constexpr, int64 = tl.tensor, tl.constexpr, tl.int64

Function = TypeVar("Function", bound=Callable[..., object])

launchers.keep_apart()


Replay = Callable[[Sequence[int], int], None]
"""Makes a recorded launch, given where the call's tensors start, and a stream."""


class Launch(NamedTuple):
    function: Any
    grid: tuple[int, ...]
    arguments: tuple[object, ...]
    options: Mapping[str, object]

    def compile(self) -> Any:
        return self.function.warmup(*self.arguments, grid=(1,), **self.options)

    def replayable(self, device: torch.device) -> Replay:
        """With bare addresses: Triton asks the driver about a tensor's, but trusts a number."""
        names = self.function.arg_names[len(self.arguments) :]
        defaults = self.function.signature.parameters
        later = (self.options.get(name, defaults[name].default) for name in names)
        arguments = Relocatable((*self.arguments, *later))
        # While another thread compiles it, this is a proxy that passes on only names.
        launch = self.compile().__getitem__((*self.grid, 1, 1)[:3])
        return lambda starts, stream: launch(*arguments.at(starts), stream=stream)


class OtherLaunch(NamedTuple):
    """Of a kernel that is not Triton's. `variant` tells such kernels apart."""

    variant: Hashable
    load: Callable[[torch.device], None]
    """Compiles and loads it, on any thread."""
    replayable: Callable[[torch.device], Replay]


class OtherKernelError(RuntimeError):
    """A kernel that is not Triton's has failed. Asked again, its runner does without it."""


rehearsal: ContextVar[list[Launch | OtherLaunch]] = ContextVar("rehearsal")


@contextlib.contextmanager
def rehearsing() -> Iterator[list[Launch | OtherLaunch]]:
    """Meanwhile, launches are listed and not made."""
    token = rehearsal.set([])
    try:
        yield rehearsal.get()
    finally:
        rehearsal.reset(token)


def current_stream(device: torch.device) -> int:
    """PyTorch's, without the object that `torch.cuda.current_stream` takes microseconds to make."""
    return 0 if device.index is None else int(driver.active.get_current_stream(device.index))


class Kernel:
    def __init__(self, function: Any) -> None:
        self.function = function

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]:
        if (listed := rehearsal.get(None)) is None:
            return functools.partial(self.launch, grid)
        return lambda *args, **named: listed.append(Launch(self.function, grid, args, named))

    def launch(self, grid: tuple[int, ...], /, *args: object, **named: object) -> None:
        try:
            self.function.run(*args, grid=grid, warmup=False, **named)
        except RuntimeError:
            with out_of_memory.as_out_of_memory_error():
                raise
        except ValueError as error:
            if not _is_about_a_graphs_memory(error, (*args, *named.values())):
                raise
            device = torch.device("cuda", torch.cuda.current_device())
            Launch(self.function, grid, args, named).replayable(device)((), current_stream(device))


def _is_about_a_graphs_memory(error: ValueError, arguments: tuple[object, ...]) -> bool:
    """With PyTorch's cudaMallocAsync backend, what a capture allocates exists only in a replay.

    Until then the driver does not know the address, and Triton takes it for the CPU's.
    """
    return (
        "cannot be accessed from Triton" in str(error)
        and all(each.is_cuda for each in arguments if isinstance(each, torch.Tensor))
        and torch.cuda.is_current_stream_capturing()
    )


def kernel(*per_batch: str) -> Callable[[Callable[..., None]], Kernel]:
    """Make a kernel. The named arguments vary by batch, so their values must not recompile it."""
    return lambda function: Kernel(triton.jit(function, do_not_specialize=per_batch))


def device_function(function: Function) -> Function:
    compiled: Function = triton.jit(function)
    return compiled


def power_of_two(value: int) -> int:
    """The least one that is not below `value`."""
    return 1 << (value - 1).bit_length()


HAS_DEPENDENT_LAUNCH = hasattr(tl.extra.cuda, "gdc_wait")
FUSED = {"enable_fp_fusion": True}
"""For every launch. Triton 3.9 warns where this is left to its default, which is to change."""
_LARGEST = tl.constexpr(fp8.LARGEST)
_SMALLEST = tl.constexpr(fp8.SMALLEST_MAGNITUDE)


@device_function
def wait_for_previous(OVERLAP: constexpr) -> None:
    """With OVERLAP a kernel starts before the one ahead of it ends, and must wait here for it."""
    if OVERLAP:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)


@device_function
def let_next_start(OVERLAP: constexpr) -> None:
    if OVERLAP:
        instruction: constexpr = "griddepcontrol.launch_dependents; // $0"
        tl.inline_asm_elementwise(instruction, "=r", [], tl.int32, False, 1)


@device_function
def scale_for(largest: Value) -> Value:
    """The scale under which this magnitude just fits into FP8."""
    return tl.maximum(largest, _SMALLEST) * (1 / _LARGEST)


@device_function
def quantize(values: Value, AXIS: constexpr) -> Value:
    """Return FP8 values and their scales, one for each run along AXIS."""
    scales = scale_for(tl.max(tl.abs(values), AXIS))
    return (values * tl.expand_dims(1 / scales, AXIS)).to(tl.float8e4nv), scales


@device_function
def swiglu(gate: Value, up: Value) -> Value:
    return up * gate / (1 + tl.exp(-gate))


@device_function
def quick_swiglu(gate: Value, up: Value) -> Value:
    """For a result that is rounded to FP8. It saves the division, and is off by at most 0.2%.

    silu(g) is max(g, 0) - |g| e / (1 + e) for e = exp(-|g|), and a cubic stands for -1 / (1 + e).
    A sigmoid made from tanh would be as quick, but has no digits left where gates are very low.
    """
    size = tl.abs(gate)
    e = tl.exp2(size * -1.442695)
    cubic = tl.fma(tl.fma(tl.fma(e, 0.221837, -0.665511), e, 0.942808), e, -0.998267)
    return up * tl.fma(size * e, cubic, tl.maximum(gate, 0.0))


@device_function
def shuffled(row: Value, SHUFFLE: constexpr) -> Value:
    """The device's half of `layouts.stored_rows`."""
    if SHUFFLE:
        within = row % SHUFFLE
        row = row - within + within % (SHUFFLE // 8) * 8 + within // (SHUFFLE // 8)
    return row


@device_function
def gate_and_up_rows(
    row: Value,
    INNER: constexpr,
    GATED: constexpr,
    UP_FIRST: constexpr,
    INTERLEAVED: constexpr,
    SHUFFLE: constexpr,
) -> Value:
    """Without a gate both are the same row, and the compiler drops the work on the second."""
    first = 2 * row if INTERLEAVED and GATED else row
    second = first + (1 if INTERLEAVED else INNER) if GATED else first
    gate = second if UP_FIRST else first
    up = first if UP_FIRST else second
    return shuffled(gate, SHUFFLE), shuffled(up, SHUFFLE)


@device_function
def load_where(pointer: Value, mask: Value, NEEDED: constexpr) -> Value:
    """A load that gives zero outside `mask`, and skips the test where sizes divide evenly."""
    return tl.load(pointer, mask, 0.0) if NEEDED else tl.load(pointer)
