"""Steers SGLang as it resolves its options, and has each scheduler say what it got."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

from fi_compat import ledger
from fi_compat.engines import sglang as table
from fi_compat.engines.deployment import Deployment
from fi_compat.integrations.common import hooks, summary
from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.sglang import options
from fi_compat.integrations.sglang.protocols import Scheduler, ServerArgs

_RECORD = "_fi_compat"
"""Our attribute of the server's arguments, which SGLang pickles for each scheduler."""


class _Record(NamedTuple):
    fallbacks: dict[str, str]
    has_trtllm_moe: bool


def install(steering: Steering) -> None:
    with ledger.timed():
        pipeline = steering.judge.engine.source.text(table.RESOLUTION.file) or ""
    if table.RESOLUTION.text in pipeline:
        name = "sglang.srt.arg_groups.resolution_hooks"
        hooks.after_import(name, functools.partial(_watch_resolution, steering))
    else:
        _stop_unless_all_binds(steering)
    name = "sglang.srt.managers.scheduler"
    hooks.after_import(name, functools.partial(_watch_schedulers, steering))


def _stop_unless_all_binds(steering: Steering) -> None:
    """With no sight of the options, any of these may be taken."""
    unknown = Deployment(frozenset(), None, None)
    for misfit in filter(None, map(steering.misfit, options.AVOIDED_BY)):
        if refusal := misfit.refusal(unknown):
            hooks.stop(refusal)


def _watch_resolution(steering: Steering, resolution_hooks: ModuleType) -> None:
    def step(arguments: ServerArgs, own_step: Callable[[ServerArgs], None]) -> None:
        own_step(arguments)
        with hooks.stopping_on_failure():
            _steer(steering, arguments)

    resolution_hooks.register_resolution_hook(table.STEP)(step)


def _steer(steering: Steering, arguments: ServerArgs) -> None:
    deployment = options.deployment_of(arguments)
    steering.fallbacks.clear()
    steering.review(deployment)
    steering.try_imports(deployment)
    findings = steering.judge.findings(deployment)
    for finding in findings:
        if finding.outcome(deployment) == "fallback":
            options.avoid(finding.decision, arguments)
            if finding.decision is table.TRTLLM_ATTENTION:  # Its fallback depends on the model.
                steering.fallbacks[finding.decision.part] = options.attention_of(arguments)
    has_trtllm_moe = any(each.decision in table.MOE for each in findings)
    setattr(arguments, _RECORD, _Record(dict(steering.fallbacks), has_trtllm_moe))


def _watch_schedulers(steering: Steering, module: ModuleType) -> None:
    report_ready = module.Scheduler.get_init_info

    @functools.wraps(report_ready)
    def get_init_info(scheduler: Scheduler) -> object:
        record = getattr(scheduler.server_args, _RECORD, _Record({}, False))
        log = functools.partial(summary.log, steering.judge.engine.title, record.fallbacks)
        # With neither tuning nor CUDA graphs, no layer has run yet, and so none has a plan.
        if record.has_trtllm_moe and not ledger.plans:
            _after_the_first_batch(scheduler, log)
        else:
            log()
        return report_ready(scheduler)

    module.Scheduler.get_init_info = get_init_info


def _after_the_first_batch(scheduler: Scheduler, step: Callable[[], None]) -> None:
    run_batch = scheduler.run_batch

    def run_the_first(*args: object, **kwargs: object) -> object:
        scheduler.run_batch = run_batch
        result = run_batch(*args, **kwargs)
        step()
        return result

    scheduler.run_batch = run_the_first
