"""What differs between two builds: arguments, enums, limits and defects."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from fi_compat.cli.document import Section
from fi_compat.features import Features
from fi_compat.versions.cutlass.call import FUNCTION as CUTLASS_FUNCTION
from fi_compat.versions.known_defects import DEFECTS

Tiers = tuple[tuple[int, int], ...]
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Signature:
    function: str
    change: Literal["added", "removed", "changed"]
    added: Sequence[str] = ()
    removed: Sequence[str] = ()
    moved: Sequence[str] = ()
    """At another position, so that a positional call changes its meaning."""
    now_required: Sequence[str] = ()
    now_optional: Sequence[str] = ()
    defaults: Sequence[tuple[str, str, str]] = ()
    """The argument, its old default and its new one."""

    def __str__(self) -> str:
        if self.change != "changed":
            return f"{self.function} is {'new' if self.change == 'added' else 'gone'}"
        moved = self.moved
        if len(moved) > 3:
            moved = [f"{moved[0]} and {len(moved) - 1} later ones"]
        verbs = {
            "adds": self.added,
            "drops": self.removed,
            "moves": moved,
            "now requires": self.now_required,
            "no longer requires": self.now_optional,
            "defaults": [f"{name} to {new} (was {old})" for name, old, new in self.defaults],
        }
        clauses = (f"{verb} {', '.join(names)}" for verb, names in verbs.items() if names)
        return f"{self.function} {'; '.join(clauses)}"


@dataclass(frozen=True)
class Member:
    enum: str
    member: str
    old: int | None
    new: int | None

    def loss(self) -> str:
        """Say what became of the old number."""
        name = f"{self.enum}.{self.member}"
        if self.new is None:
            return f"{name} = {self.old} is gone"
        return f"{name} is renumbered from {self.old} to {self.new}"


@dataclass(frozen=True)
class Limit:
    method: str
    old: Tiers | None
    new: Tiers | None

    def __str__(self) -> str:
        old, new = (
            " or ".join(f"{e} experts, top-{k}" for e, k in tiers or ())
            or "not shown in the source"
            for tiers in (self.old, self.new)
        )
        return f"{self.method}: {new} (was {old})"


@dataclass(frozen=True)
class Defects:
    fixed: Sequence[str]
    introduced: Sequence[str]
    undecided: Sequence[str]
    """One build's source shows neither the defect nor its fix."""


@dataclass(frozen=True)
class Changes:
    arguments: Sequence[Signature]
    enums: Sequence[Member]
    limits: Sequence[Limit]
    defects: Defects
    artifacts: Sequence[str] = ()
    """The old and the new name of the GEMM binaries, if both are known and they differ."""

    def sections(self) -> list[Section]:
        """Those that have something to say."""
        sections = [
            Section("Defects introduced", [*map(_with_remedy, self.defects.introduced)]),
            Section("Defects fixed", [*map(_described, self.defects.fixed)]),
            Section("Defects that one side's source leaves undecided", self.defects.undecided),
            Section("Arguments", [*map(str, self.arguments)]),
            Section("Enums", [*_enum_lines(self.enums)]),
            Section("Limits", [*map(str, self.limits)]),
            Section(
                "GEMM binaries", [" gives way to ".join(self.artifacts)] if self.artifacts else []
            ),
        ]
        return [section for section in sections if section.items]


def between(old: Features, new: Features) -> Changes:
    members = [
        Member(enum, *change)
        for enum, before, after in _differing(old.enums, new.enums)
        for change in _differing(before or {}, after or {})
    ]
    limits = [Limit(*change) for change in _differing(old.limits, new.limits)]
    artifacts: tuple[str, ...] = ()
    if old.artifact and new.artifact and old.artifact != new.artifact:
        artifacts = old.artifact, new.artifact
    return Changes([*_signatures(old, new)], members, limits, _defects(old, new), artifacts)


def _differing(
    old: Mapping[str, _Value], new: Mapping[str, _Value]
) -> Iterator[tuple[str, _Value | None, _Value | None]]:
    for key in {**new, **old}:
        if old.get(key) != new.get(key):
            yield key, old.get(key), new.get(key)


def _signatures(old: Features, new: Features) -> Iterator[Signature]:
    # Every build has the CUTLASS function. A report that was saved without it has no say on that.
    unrecorded = {CUTLASS_FUNCTION} - (old.parameters.keys() & new.parameters.keys())
    for name in sorted({*old.parameters, *new.parameters} - unrecorded):
        if name not in old.parameters or name not in new.parameters:
            yield Signature(name, "added" if name in new.parameters else "removed")
            continue
        before, after = old.parameters[name], new.parameters[name]
        kept = [each for each in after if each in before]
        was, now = old.required[name], new.required[name]
        signature = Signature(
            name,
            "changed",
            added=tuple(each for each in after if each not in before),
            removed=tuple(each for each in before if each not in after),
            moved=tuple(each for each in kept if before.index(each) != after.index(each)),
            now_required=tuple(each for each in now if each not in was),
            now_optional=tuple(each for each in kept if each in was and each not in now),
            defaults=tuple(
                (each, first, second)
                for each, first, second in _differing(
                    *(b.defaults.get(name, {}) for b in (old, new))
                )
                if first and second
            ),
        )
        if signature != Signature(name, "changed"):
            yield signature


def _defects(old: Features, new: Features) -> Defects:
    if not (old.parameters and new.parameters):  # A missing build has fixed no defect.
        return Defects([], [], [])
    states = {name: (each.present_in(old), each.present_in(new)) for name, each in DEFECTS.items()}
    return Defects(
        fixed=[name for name, state in states.items() if state == (True, False)],
        introduced=[name for name, state in states.items() if state == (False, True)],
        undecided=[name for name, state in states.items() if state.count(None) == 1],
    )


def _described(name: str) -> str:
    return f"{name}: for {DEFECTS[name].trigger}, {DEFECTS[name].symptom}."


def _with_remedy(name: str) -> str:
    return f"{_described(name)} Remedy in fi_compat: {DEFECTS[name].remedy.text}."


def _enum_lines(members: Sequence[Member]) -> Iterator[str]:
    """One line for each change of meaning, and one for all that an enum gains."""
    gains: dict[str, list[str]] = {}
    for each in members:
        if each.old is None:
            gains.setdefault(each.enum, []).append(f"{each.member} = {each.new}")
        else:
            yield each.loss()
    yield from (f"{enum} gains {', '.join(names)}" for enum, names in gains.items())
