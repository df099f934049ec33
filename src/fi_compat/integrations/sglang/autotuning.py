"""Has SGLang tune in memory, where the build lacks what its caches of tactics are built on."""

import contextlib
import functools
from collections.abc import Iterator
from types import ModuleType

from fi_compat.engines import sglang as table
from fi_compat.integrations.common import hooks
from fi_compat.integrations.common.steering import Steering


def install(steering: Steering) -> None:
    name = "sglang.srt.model_executor.runner.flashinfer_autotune"
    hooks.after_import(name, functools.partial(_tune_in_memory, steering))


def _tune_in_memory(steering: Steering, tuning: ModuleType) -> None:
    misfit = steering.misfit(table.AUTOTUNING)
    if misfit is None:
        return

    @contextlib.contextmanager
    def in_memory(model_runner: object) -> Iterator[None]:
        from fi_compat.versions.patches import autotuning

        hooks.warn(misfit.line())
        with autotuning.tuning(skip_ops=tuning.get_flashinfer_autotune_skip_ops()):
            yield

    vars(tuning).update(
        uses_flashinfer_managed_autotune_cache=lambda: False, _json_cache_autotune=in_memory
    )
