"""What an engine does on a build, part by part, without the plug-in and with it."""

import functools
from dataclasses import dataclass, replace
from typing import Literal

from packaging.version import Version

from fi_compat import features
from fi_compat.engines import binding, history
from fi_compat.engines.api import Api
from fi_compat.engines.binding import Mismatch
from fi_compat.engines.decision import Decision
from fi_compat.engines.deployment import Deployment
from fi_compat.engines.engine import Engine
from fi_compat.engines.uses import Use
from fi_compat.features import Features
from fi_compat.probing.identity import parse_version

FLASHINFER = "FlashInfer"

Outcome = Literal["fits", "adapted", "fallback", "refused"]
"""With the plug-in: FlashInfer as it is, FlashInfer adapted, the next choice, or no start."""


@dataclass(frozen=True)
class Finding:
    """One decision of one engine, on one build."""

    engine: Engine
    decision: Decision
    build: str
    """FlashInfer's version."""
    uses: tuple[Use, ...]
    mismatches: tuple[Mismatch, ...]
    is_in_the_source: bool = True
    """False where the calls bind, and an import failed for what lies outside FlashInfer."""

    @property
    def failure(self) -> str | None:
        """What the engine runs into without the plug-in."""
        first = self.mismatches[0] if self.mismatches else None
        return first.error if first and not first.is_survived else None

    @property
    def reason(self) -> str:
        first, *others = self.mismatches
        more = f" (and {len(others)} more mismatch{'es' * (len(others) > 1)})" * bool(others)
        return f"FlashInfer {self.build} {first.reason}{more}"

    @functools.cached_property
    def works_on(self) -> str | None:
        """The first later release on which the calls bind, or else the last earlier one."""
        if not self.is_in_the_source:
            return None
        try:
            fitting = [
                release
                for release in history.releases()
                if not binding.mismatches(self.uses, history.RecordedApi(release))
                and not _spoiling(self.decision, self.uses, features.recorded(Version(release)))
            ]
        except history.NotRecorded:
            return self.engine.pinned_flashinfer
        own = parse_version(self.build) or Version("0")
        later = (release for release in fitting if Version(release) > own)
        return next(later, fitting[-1] if fitting else None)

    @property
    def is_too_new(self) -> bool:
        """Only earlier builds fit."""
        own, fitting = parse_version(self.build), parse_version(self.works_on or "")
        return bool(own and fitting and fitting < own)

    def outcome(self, deployment: Deployment) -> Outcome:
        if not self.mismatches:
            return "fits"
        if self.refusal(deployment):
            return "refused"
        return "adapted" if self.decision.is_adapted else "fallback"

    def line(self) -> str:
        """For a log: what the engine takes, why, and the build that would not need it."""
        decision, fitting = self.decision, self.works_on
        side = "up to" if self.is_too_new else "from"
        until = f" It is not needed {side} FlashInfer {fitting}." if fitting else ""
        return f"{decision.part}: {decision.fallback}, because {self.reason}.{until}"

    def refusal(self, deployment: Deployment) -> str | None:
        """Say why the engine must not start, and the ways out. None if it may."""
        decision, title = self.decision, self.engine.title
        if not self.mismatches:
            return None
        can_steer = decision.fallback is not None and decision.can_be_steered(self.engine.source)
        if (named := decision.named_in(deployment)) and not decision.is_adapted:
            problem = f"{named} asks for FlashInfer's {decision.part}"
            way_out = "Remove that setting" if can_steer or not self.failure else None
        elif can_steer or not self.failure:
            return None
        elif decision.fallback is None or not self.is_in_the_source:
            problem, way_out = f"{title} needs FlashInfer for {decision.part}", None
        else:
            problem = f"fi_compat cannot find where {title} decides on {decision.part}"
            way_out = "Upgrade fi_compat"
            way_out += f", or start with {decision.way_out}" if decision.way_out else ""
        install = f"install FlashInfer {self.works_on}" if self.works_on else "change FlashInfer"
        install = install if self.is_in_the_source else "mend that import"
        ways = f"{way_out}, or {install}" if way_out else install[0].upper() + install[1:]
        return f"{problem}, but {self.reason}. {ways}."


def _spoiling(decision: Decision, uses: tuple[Use, ...], build: Features | None) -> list[Mismatch]:
    defect = decision.spoiled_by
    if not (defect and uses and build and defect.present_in(build)):
        return []
    return [Mismatch(uses[0], binding.SPOILED, f"has {defect.id} ({defect.symptom})")]


class Judge:
    """Binds each decision's calls when it is first asked about."""

    def __init__(self, engine: Engine, api: Api, build: Features) -> None:
        self.engine, self._api, self._build = engine, api, build
        self._findings: dict[Decision, Finding] = {}

    def finding(self, decision: Decision) -> Finding:
        if decision not in self._findings:
            uses = self.engine.uses(decision)
            found = binding.mismatches(uses, self._api) or _spoiling(decision, uses, self._build)
            version = self._build.version or "of unknown version"
            self._findings[decision] = Finding(self.engine, decision, version, uses, tuple(found))
        return self._findings[decision]

    def add(self, decision: Decision, mismatch: Mismatch) -> Finding:
        """Take in a failure that the source did not show."""
        fitting = self.finding(decision)
        self._findings[decision] = replace(fitting, mismatches=(mismatch,), is_in_the_source=False)
        return self._findings[decision]

    def findings(self, deployment: Deployment) -> list[Finding]:
        """Those of the parts for which this deployment would take FlashInfer."""
        source = self.engine.source
        taken = (each for each in self.engine.decisions if each.applies(deployment, source))
        return [finding for finding in map(self.finding, taken) if finding.uses]
