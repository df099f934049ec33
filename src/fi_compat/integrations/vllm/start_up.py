"""Steers vLLM as it makes its configuration, and follows each worker through its start."""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import cast

from fi_compat import __version__, features
from fi_compat.engines.deployment import Deployment
from fi_compat.integrations.common import hooks, summary
from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.vllm import settings
from fi_compat.integrations.vllm.protocols import Config, Worker, WorkerWrapper

_RECORD = "fi_compat"
"""Our entry in `additional_config`, which reaches each worker and keys the compile cache."""
_VARIABLES = "FI_COMPAT_BACKEND", "FI_COMPAT_ROUTING"


def install(mode: str, steering: Steering | None) -> None:
    """`steering` is None where there is no FlashInfer."""
    start = _Start(mode, steering)
    hooks.after_import("vllm.config.vllm", start.watch_configurations)
    hooks.after_import("vllm.v1.worker.worker_base", start.watch_workers)


class _Start:
    def __init__(self, mode: str, steering: Steering | None) -> None:
        self._mode, self._steering = mode, steering
        self._fallbacks = steering.fallbacks if steering else {}

    def watch_configurations(self, module: ModuleType) -> None:
        """Before vLLM fills in its defaults, an option that is set is one that the user named."""
        _around(module.VllmConfig, "__post_init__", before=self._configure)

    def watch_workers(self, module: ModuleType) -> None:
        """A spawned worker loads its plug-ins inside `init_worker`, too late to watch that."""
        _around(module.WorkerWrapperBase, "init_device", before=self._follow)

    def _configure(self, config: Config) -> None:
        # vLLM also makes empty configurations, and copies of the one that it serves with.
        if config.model_config is None or _RECORD in settings.additional(config):
            return
        if isinstance(config.additional_config, dict):  # The caller may use its own again.
            config.additional_config = dict(config.additional_config)
        self._fallbacks.clear()
        self._judge(config, Steering.review)

    def _follow(self, wrapper: WorkerWrapper) -> None:
        worker, config = wrapper.worker, wrapper.worker.vllm_config
        record = cast(dict[str, object], settings.additional(config).get(_RECORD, {}))
        self._fallbacks.update(cast(dict[str, str], record.get("fallbacks", {})))
        if record.get("flashinfer") == features.probe().version:
            self._apply(config)  # This process may not have inherited the front end's variables.
        else:  # The front end is on a machine with another build.
            self._judge(config, Steering.review)
        _around(type(worker), "load_model", before=self._try_imports)
        _around(type(worker), "compile_or_warm_up_model", after=self._report)

    def _try_imports(self, worker: Worker) -> None:
        self._judge(worker.vllm_config, Steering.try_imports)

    def _judge(self, config: Config, step: Callable[[Steering, Deployment], None]) -> None:
        if self._steering and config.model_config:
            step(
                self._steering, settings.deployment_of(config, config.model_config, self._steering)
            )
        self._apply(config)

    def _report(self, worker: Worker) -> None:
        summary.log(f"vLLM {importlib.import_module('vllm').__version__}", self._fallbacks)

    def _apply(self, config: Config) -> None:
        for decision, avoid in settings.AVOIDED_BY.items():
            if decision.part in self._fallbacks:
                avoid(config)
        if not isinstance(config.additional_config, dict):
            hooks.warn("vLLM's compile cache is off: its key cannot hold what fi_compat changes.")
            os.environ["VLLM_DISABLE_COMPILE_CACHE"] = "1"
        # With the engine's version, these decide every kernel that we make vLLM take or pass over.
        settings.additional(config)[_RECORD] = {
            "version": __version__,
            "mode": self._mode,
            "flashinfer": features.probe().version,
            "commit": features.probe().commit,
            "variables": {name: os.environ.get(name) for name in _VARIABLES},
            "fallbacks": dict(self._fallbacks),
        }


def _around(
    kind: type,
    name: str,
    before: Callable[..., None] | None = None,
    after: Callable[..., None] | None = None,
) -> None:
    """Run steps of ours around a method. Each gets only the instance."""
    method = getattr(kind, name)
    if getattr(method, "is_watched", False):
        return

    @functools.wraps(method)
    def watched(instance: object, *args: object, **kwargs: object) -> object:
        if before:
            hooks.stopping_on_failure()(before)(instance)
        result = method(instance, *args, **kwargs)
        if after:
            hooks.stopping_on_failure()(after)(instance)
        return result

    vars(watched)["is_watched"] = True
    setattr(kind, name, watched)
