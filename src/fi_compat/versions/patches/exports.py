"""Changes what an imported FlashInfer exports, for `rebind()`."""

import enum
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Callable, Sequence
from types import ModuleType

from torch import Tensor

from fi_compat.versions import library
from fi_compat.versions.library import MoeFunction


def _module(name: str = "") -> ModuleType:
    return importlib.import_module(f"flashinfer.{name}".rstrip("."))


def replace_function(name: str, make: Callable[[MoeFunction | None], MoeFunction]) -> None:
    """Put `make(original)` wherever a module holds the function, under whatever name.

    The original is None where the build has none.
    """
    original, core = library.keep_original(name), _module("fused_moe.core")
    own = getattr(core, name, None)
    if original is None:
        replacement = make(None)
        setattr(core, name, replacement)
    elif own is None or own is original or own.__module__.startswith("fi_compat."):
        replacement = make(original)
        _replace_everywhere(original, replacement)
    else:
        replacement = _replace_with_its_wrapper(name, own, original, make)
    for module in (_module("fused_moe"), _module()):
        setattr(module, name, replacement)


def _replace_with_its_wrapper(
    name: str, own: MoeFunction, wrapper: MoeFunction, make: Callable[[MoeFunction], MoeFunction]
) -> MoeFunction:
    """Someone, such as a profiler, has exported a wrapper of FlashInfer's own function.

    We go on calling the wrapper. It may look the function up in any module, and must not find us.
    """
    thread = threading.local()

    @functools.wraps(wrapper)
    def entered(*args: object, **kwargs: object) -> Tensor | Sequence[Tensor]:
        thread.is_in_wrapper = True
        try:
            return wrapper(*args, **kwargs)
        finally:
            thread.is_in_wrapper = False

    @functools.wraps(own)
    def ours_unless_in_wrapper(*args: object, **kwargs: object) -> object:
        return (own if getattr(thread, "is_in_wrapper", False) else replacement)(*args, **kwargs)

    library.originals[name] = entered
    replacement = make(entered)
    _replace_everywhere(wrapper, replacement)
    _replace_everywhere(own, ours_unless_in_wrapper)
    return replacement


def _replace_everywhere(old: object, new: object) -> None:
    for module in list(sys.modules.values()):
        if issubclass(type(module), ModuleType):
            held = object.__getattribute__(module, "__dict__")  # Wakes no lazy module.
            held.update({name: new for name, value in list(held.items()) if value is old})


def add_enum(ours: type[enum.IntEnum]) -> None:
    """Give each module that lacks the enum the build's own, or else ours.

    A build's enum gains no members: engines read those as a list of what its kernels can do.
    """
    modules, name = (_module("fused_moe.core"), _module("fused_moe"), _module()), ours.__name__
    kept = next((getattr(each, name) for each in modules if hasattr(each, name)), ours)
    for module in modules:
        if not hasattr(module, name):
            setattr(module, name, kept)


def add_layout_helpers() -> None:
    """Supply what engines use at load to shuffle NVFP4 and MXFP8 weights."""
    core = _module("fused_moe.core")
    name = "_maybe_get_cached_w3_w1_permute_indices"
    gated = getattr(core, name, None)
    if gated and "is_gated_act_gemm" not in inspect.signature(gated).parameters:

        @functools.wraps(gated)
        def indices(*args: object, is_gated_act_gemm: bool = True, **kwargs: object) -> Tensor:
            # Without a gate to interleave, the rows are shuffled as the second matrix's are.
            shuffle = gated if is_gated_act_gemm else core.get_w2_permute_indices_with_cache
            rows: Tensor = shuffle(*args, **kwargs)
            return rows

        del indices.__wrapped__
        setattr(core, name, indices)
    if not hasattr(_module("quantization"), "__path__"):  # It became a package in 0.6.7.
        sys.modules["flashinfer.quantization.fp4_quantization"] = _module("fp4_quantization")
