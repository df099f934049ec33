"""Changes what an imported FlashInfer exports, for `rebind()`.

`fused_moe.core` keeps its own functions, since the rest of FlashInfer is built on them.
"""

import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import ModuleType

from torch import Tensor

from fi_compat.versions import library
from fi_compat.versions.library import MoeFunction


def _module(name: str = "") -> ModuleType:
    return importlib.import_module(f"flashinfer.{name}".rstrip("."))


def replace_function(name: str, make: Callable[[MoeFunction | None], object]) -> None:
    """Export `make(original)` under this name. The original is None where the build has none."""
    original = library.keep_original(name)
    replacement = make(original)
    for module in (_module("fused_moe"), _module()):
        setattr(module, name, replacement)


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


def early_importers() -> Iterator[tuple[str, str]]:
    """Name each module outside FlashInfer that holds an original function, and the function."""
    for module_name, module in list(sys.modules.items()):
        if isinstance(module, ModuleType) and module_name.partition(".")[0] != "flashinfer":
            held = object.__getattribute__(module, "__dict__")  # Wakes no lazy module.
            for name, original in library.originals.items():
                if original is not None and held.get(name) is original:
                    yield module_name, name
