"""Triton behind typed names, and the device helpers that every kernel file shares."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, TypeVar

import triton
import triton.language as tl
from packaging.version import Version

from fi_compat.numerics import fp8

if TYPE_CHECKING:
    # Kernel arguments exist only inside Triton's compiler, where mypy has nothing to check.
    Value: TypeAlias = Any
    constexpr: TypeAlias = Any
else:
    Value, constexpr = tl.tensor, tl.constexpr

Function = TypeVar("Function", bound=Callable[..., object])


class Kernel(Protocol):
    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., object]: ...


def kernel(*per_batch: str) -> Callable[[Callable[..., None]], Kernel]:
    """Make a kernel. The named integers vary by batch, so their values must not recompile it."""
    decorator: Callable[[Callable[..., None]], Kernel] = triton.jit(do_not_specialize=per_batch)
    return decorator


def device_function(function: Function) -> Function:
    compiled: Function = triton.jit(function)
    return compiled


def power_of_two(value: int) -> int:
    """The least one that is not below `value`."""
    return 1 << (value - 1).bit_length()


HAS_DEPENDENT_LAUNCH = hasattr(tl.extra.cuda, "gdc_wait")
# Gluon is experimental, and each release changes it.
HAS_KNOWN_GLUON = (3, 6) <= Version(triton.__version__).release[:2] <= (3, 9)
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
def quantize(values: Value, AXIS: constexpr) -> Value:
    """Return FP8 values and their scales, one for each run along AXIS."""
    scales = tl.maximum(tl.max(tl.abs(values), AXIS), _SMALLEST) * (1 / _LARGEST)
    return (values * tl.expand_dims(1 / scales, AXIS)).to(tl.float8e4nv), scales


@device_function
def swiglu(gate: Value, up: Value) -> Value:
    return up * gate / (1 + tl.exp(-gate))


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
