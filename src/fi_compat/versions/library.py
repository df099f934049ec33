"""The installed FlashInfer behind typed names. Nothing else imports it."""

import contextlib
import enum
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, cast

from torch import Tensor

from fi_compat import failures
from fi_compat.errors import UnsupportedError

_HOMES = "fused_moe", "fused_moe.core"
_CALLS_BETWEEN_TRIMS = 1024
_calls = itertools.count(1)


class MoeFunction(Protocol):
    def __call__(self, *leading: object, **arguments: object) -> Tensor | Sequence[Tensor]: ...


class _Cached(Protocol):
    def cache_clear(self) -> None: ...


class _Tuner(Protocol):
    is_tuning_mode: bool
    _find_nearest_profile: _Cached

    def clear_cache(self) -> None: ...


class _TunerClass(Protocol):
    def get(self) -> _Tuner: ...


originals: dict[str, MoeFunction | None] = {}
"""The functions that `rebind()` has replaced, with None for those that it added."""


def _search(name: str, *modules: str) -> object:
    """Pass over our own functions and enums, wherever someone has put them into FlashInfer."""
    try:
        for module in modules:
            found = getattr(importlib.import_module(f"flashinfer.{module}"), name, None)
            if found and not getattr(found, "__module__", "").startswith("fi_compat."):
                return found
    except Exception as error:  # FlashInfer raises RuntimeError and others at import.
        raise UnsupportedError(
            f"FlashInfer cannot be imported ({type(error).__name__}: {error})"
        ) from error
    return None


def _find(name: str, *modules: str) -> object:
    if found := _search(name, *modules):
        return found
    raise UnsupportedError(f"the imported FlashInfer has no {name}")


def function(name: str) -> MoeFunction:
    return originals.get(name) or cast(MoeFunction, _find(name, *_HOMES))


def load_module() -> None:
    """Have FlashInfer compile or fetch its native module. That can take minutes to fail."""
    if reason := failures.standing(load_module):
        raise UnsupportedError(reason)
    load = cast(Callable[[], object] | None, _search("get_trtllm_moe_sm100_module", *_HOMES))
    trial = failures.Trial(load_module)
    try:
        if load is not None:
            load()  # FlashInfer keeps a module that it has loaded.
    except Exception as error:  # Compilers and downloads raise all kinds.
        if failures.is_full_gpu(error) or failures.is_full_host(error):
            raise
        reason = (
            f"FlashInfer could not build or fetch its MoE module ({type(error).__name__}: {error})"
        )
        trial.failed(reason)
        raise UnsupportedError(reason) from error
    trial.succeeded()


def exported(name: str) -> MoeFunction:
    """What a caller of `flashinfer.fused_moe` gets, which may be ours."""
    return cast(MoeFunction, getattr(importlib.import_module("flashinfer.fused_moe"), name))


def keep_original(name: str) -> MoeFunction | None:
    return originals.setdefault(name, cast(MoeFunction | None, _search(name, *_HOMES)))


def member(enum_name: str, name: str) -> enum.IntEnum:
    """Look up this build's member by name, since the numbers move between releases."""
    members = cast(type[enum.IntEnum], _find(enum_name, "fused_moe.core", "tllm_enums")).__members__
    if name not in members:
        raise UnsupportedError(f"this FlashInfer build has no {enum_name}.{name}; upgrade it")
    return members[name]


def tuner() -> _Tuner:
    return cast(_TunerClass, _find("AutoTuner", "autotuner")).get()


@contextlib.contextmanager
def untuned() -> Iterator[None]:
    """Suspend an enclosing `autotune()`. From 0.6.7 a nested `autotune(False)` does not."""
    shared = tuner()
    if not shared.is_tuning_mode:
        yield
        return
    shared.is_tuning_mode = False
    try:
        yield
    finally:
        shared.is_tuning_mode = True


def trim_tuner_cache() -> None:
    """Bound the memo of shape lookups. Tuned tactics live elsewhere and are kept."""
    if next(_calls) % _CALLS_BETWEEN_TRIMS == 0:
        with contextlib.suppress(AttributeError):  # A build that we cannot read may not have it.
            tuner()._find_nearest_profile.cache_clear()  # noqa: SLF001 (It has no other way.)
