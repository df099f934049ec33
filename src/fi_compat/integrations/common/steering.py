"""Judges the running engine on the installed build, and tells the user of each fallback."""

import functools
import importlib
import sys

from fi_compat import features, ledger
from fi_compat.engines import engine, source
from fi_compat.engines.api import SourceApi
from fi_compat.engines.binding import Mismatch
from fi_compat.engines.decision import Decision
from fi_compat.engines.deployment import Deployment
from fi_compat.engines.judging import Finding, Judge
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.common import hooks


class Steering:
    """One for each process. It reads no source until it is asked."""

    def __init__(self, engine_name: str) -> None:
        self._engine_name = engine_name
        self.fallbacks: dict[str, str] = {}
        """What the engine takes in place of FlashInfer, by the part."""

    @functools.cached_property
    def _api(self) -> SourceApi:
        flashinfer = source.installed("flashinfer")
        if flashinfer is None:
            raise UnsupportedError("flashinfer cannot be found on sys.path.")
        return SourceApi(flashinfer)

    @functools.cached_property
    def judge(self) -> Judge:
        running = engine.installed(self._engine_name)
        if running is None:
            raise UnsupportedError(f"{self._engine_name} cannot be found on sys.path.")
        return Judge(running, self._api, features.probe())

    def misfit(self, decision: Decision) -> Finding | None:
        """Return the finding, if the engine's calls here do not bind."""
        with ledger.timed():
            finding = self.judge.finding(decision)
        return finding if finding.mismatches else None

    def review(self, deployment: Deployment) -> None:
        """Stop the engine if it cannot serve this deployment, and otherwise log each fallback."""
        with ledger.timed():
            findings = self.judge.findings(deployment)
        for finding in findings:
            self._act_on(finding, deployment)

    def try_imports(self, deployment: Deployment) -> None:
        """A module can fail for what lies outside FlashInfer, such as a missing package.

        Engines import some only in the first request that needs them. This starts CUDA.
        """
        with ledger.timed():
            fitting = [each for each in self.judge.findings(deployment) if not each.mismatches]
        for finding in fitting:
            if not finding.decision.is_adapted and (mismatch := _failed_import(finding)):
                self._act_on(self.judge.add(finding.decision, mismatch), deployment)

    def hide_if_unimportable(self, module: str) -> None:
        """Engines expect ImportError of a module that they cannot have, and get TypeError."""
        with ledger.timed():
            least = self._api.least_python(module)
        if least and sys.version_info < least:
            sys.modules[module] = None  # type: ignore[assignment]

    def announce(self, finding: Finding) -> None:
        part, fallback = finding.decision.part, finding.decision.fallback
        if part not in self.fallbacks and fallback:
            self.fallbacks[part] = fallback
            with ledger.timed():
                hooks.warn(finding.line())

    def _act_on(self, finding: Finding, deployment: Deployment) -> None:
        if refusal := finding.refusal(deployment):
            hooks.stop(refusal)
        if finding.outcome(deployment) == "fallback":
            self.announce(finding)


def _failed_import(finding: Finding) -> Mismatch | None:
    for use in finding.uses:
        try:
            if use.module and not use.caught:
                importlib.import_module(use.module)
        except Exception as error:  # noqa: BLE001 (A package of another version raises all kinds.)
            kind = type(error).__name__
            return Mismatch(use, kind, f"cannot import {use.module} here ({kind}: {error})")
    return None
