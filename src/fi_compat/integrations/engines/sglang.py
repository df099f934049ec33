"""SGLang: its look-up of activations, its autotuning, and advice on what is not MoE."""

import contextlib
import functools
import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from fi_compat import features, versions
from fi_compat.integrations.engines import hooks
from fi_compat.versions import demands

_ACTIVATIONS = {
    ("silu", True): "Swiglu",
    ("gelu", True): "Geglu",
    ("situ", True): "Situ",
    ("silu", False): "Silu",
    ("gelu", False): "Gelu",
    ("relu2", False): "Relu2",
}
_TUNING_SEAMS = (
    "uses_flashinfer_managed_autotune_cache",
    "_json_cache_autotune",
    "get_flashinfer_autotune_skip_ops",
)
_NOT_MOE = {
    "attention": ("srt/layers/attention/flashinfer_backend.py", "--attention-backend triton"),
    "sampler": ("srt/layers/sampler.py", "--sampling-backend pytorch"),
}


def install() -> None:
    folder = hooks.folder_of("sglang")
    hooks.after_import("sglang.srt.layers.moe.moe_runner.flashinfer_trtllm", _mend_activations)
    hooks.after_import("sglang.srt.model_executor.runner.flashinfer_autotune", _await_flashinfer)
    hooks.after_import("flashinfer", lambda flashinfer: _advise_on_imports(folder))
    _advise_on_version(folder)


def _mend_activations(runner: ModuleType) -> None:
    """SGLang names every activation that it knows to look up one, and older builds lack some."""
    look_up = getattr(runner, "get_activation_type", None)
    if look_up is None:
        return

    @functools.cache
    def get_activation_type(activation: str, is_gated: bool = True) -> int:
        from fi_compat.versions import library

        try:
            return int(look_up(activation, is_gated))
        except AttributeError:
            if (name := _ACTIVATIONS.get((activation, is_gated))) is None:
                raise
        # The build has an enum, or SGLang would have found every name in ours.
        return library.member("ActivationType", name).value

    vars(runner)["get_activation_type"] = get_activation_type


def _await_flashinfer(tuning: ModuleType) -> None:
    hooks.after_import("flashinfer", lambda flashinfer: _mend_tuning(tuning))


def _mend_tuning(tuning: ModuleType) -> None:
    """Tune in memory where the build lacks what SGLang's caches of tactics are built on."""
    from fi_compat.versions import tuner

    unmet = demands.unmet(inspect.getsource(tuning), at_import=False)
    if not unmet:
        return
    problem = (
        f"SGLang's autotuning needs {', '.join(unmet)}, which FlashInfer "
        f"{features.probe().version} lacks."
    )
    if not all(hasattr(tuning, name) for name in _TUNING_SEAMS):
        hooks.warn(f"{problem} Pass --disable-flashinfer-autotune, or upgrade fi_compat.")
        return

    @contextlib.contextmanager
    def in_memory(model_runner: object) -> Iterator[None]:
        hooks.warn(f"{problem} Each rank tunes by itself, and anew at every start.")
        with tuner.tuning(skip_ops=tuning.get_flashinfer_autotune_skip_ops()):
            yield

    vars(tuning).update(
        uses_flashinfer_managed_autotune_cache=lambda: False, _json_cache_autotune=in_memory
    )


def _advise_on_imports(folder: Path) -> None:
    for part, (file, setting) in _NOT_MOE.items():
        if unmet := demands.unmet(hooks.text_of(folder / file), at_import=True):
            hooks.warn(
                f"SGLang's FlashInfer {part} needs {', '.join(unmet)}, which FlashInfer "
                f"{features.probe().version} lacks, and fi_compat mends only MoE. Pass {setting}."
            )


def _advise_on_version(folder: Path) -> None:
    """SGLang makes this check before anything imports FlashInfer."""
    source, build = hooks.text_of(folder / "srt/entrypoints/engine.py"), features.probe()
    least = re.search(r'assert_pkg_version\(\s*"flashinfer_python",\s*"([\d.]+)"', source)
    if least and versions.precedes(build, least[1]):
        hooks.warn(
            f"SGLang refuses FlashInfer {build.version} for attention, where it wants {least[1]}, "
            f"and fi_compat mends only MoE. Pass {_NOT_MOE['attention'][1]}."
        )
