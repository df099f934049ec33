"""The newer interface of FlashInfer's autotuner, on builds that have only `autotune(tune_mode)`."""

import contextlib
import importlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterator
from typing import Any

from fi_compat.errors import log_once
from fi_compat.versions import library

_log = logging.getLogger(__name__)
# None of these changes a result: each says which sizes are tuned, or where tactics are kept.
_SPEED_ONLY = {
    "cache": "tunes anew at every start",
    "tuning_buckets": "tunes its own batch sizes",
    "round_up": "tunes its own batch sizes",
}


def complete() -> None:
    """Add to the imported build what vLLM's start-up tuning uses and the build lacks."""
    autotuner = importlib.import_module("flashinfer.autotuner")
    vars(autotuner).setdefault("set_autotune_process_group", _tune_alone)
    if not hasattr(autotuner.AutoTuner.get(), "_dirty"):
        autotuner.AutoTuner._dirty = False  # noqa: SLF001 (vLLM reads it, to know whether to save.)
    utils = importlib.import_module("flashinfer.fused_moe.utils")
    if not hasattr(utils, "get_hybrid_num_tokens_buckets"):
        vars(utils)["get_hybrid_num_tokens_buckets"] = utils.get_last_power_of_2_num_tokens_buckets
    if {"skip_ops", *_SPEED_ONLY} - inspect.signature(autotuner.autotune).parameters.keys():
        vars(autotuner)["autotune"] = _completed(autotuner.autotune)


def tuning(skip_ops: Collection[str]) -> contextlib.AbstractContextManager[None]:
    autotune = importlib.import_module("flashinfer.autotuner").autotune
    return _completed(autotune)(True, skip_ops=skip_ops)


def _tune_alone(group: object) -> None:
    if group is not None:
        log_once(_log, "This FlashInfer cannot tune across ranks, so each chooses its own tactics.")


def _completed(
    original: Callable[..., Any],
) -> Callable[..., contextlib.AbstractContextManager[None]]:
    known = inspect.signature(original).parameters

    @contextlib.contextmanager
    def autotune(
        *args: object, skip_ops: Collection[str] | None = None, **options: object
    ) -> Iterator[None]:
        for name in sorted(_SPEED_ONLY.keys() & options.keys() - known.keys()):
            del options[name]
            log_once(_log, f"This FlashInfer's autotune() has no {name}=, and {_SPEED_ONLY[name]}.")
        if "skip_ops" in known:
            options["skip_ops"], skip_ops = skip_ops, None
        with original(*args, **options), _skipping(skip_ops or ()):
            yield

    return autotune


@contextlib.contextmanager
def _skipping(operations: Collection[str]) -> Iterator[None]:
    tuner = importlib.import_module("flashinfer.autotuner").AutoTuner
    choose_one = tuner.choose_one

    def choose(self: object, custom_op: str, *args: object, **kwargs: object) -> object:
        with library.untuned() if custom_op in operations else contextlib.nullcontext():
            return choose_one(self, custom_op, *args, **kwargs)

    tuner.choose_one = choose
    try:
        yield
    finally:
        tuner.choose_one = choose_one
