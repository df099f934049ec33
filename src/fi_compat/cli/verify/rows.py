"""Runs every rank of every model on every backend, and gathers one row for each backend."""

import math
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fi_compat.backends.registry import BACKENDS
from fi_compat.cli.text import printable
from fi_compat.cli.verify.messages import DIRECT, DROP_IN, Measure, Model, Step, Task
from fi_compat.cli.verify.supervisor import Supervisor
from fi_compat.errors import InputError
from fi_compat.spec.sharding import Ranks

VERIFIED = {name: each for name, each in BACKENDS.items() if not each.is_reference}
_WAYS = [(name, routing) for name, each in VERIFIED.items() for routing in each.routings]


@dataclass
class Row:
    model: Model
    backend: str
    routing: str
    measures: list[tuple[Ranks, Measure]] = field(default_factory=list)
    stopped: str | None = None
    """The outcome that ended the row early."""
    details: tuple[str, ...] = ()
    caveats: tuple[str, ...] = ()
    seconds: float = 0
    defect: str | None = None
    """Set in a row that holds only the inputs for one known defect."""
    by_defect: dict[str, "Row"] = field(default_factory=dict)
    """A row for each defect that a named routing keeps."""
    chosen: tuple[str, str] | None = None
    """The backend and routing that the drop-in functions took, on the first rank."""

    def add(self, ranks: Ranks, measure: Measure) -> None:
        row = self
        if measure.defect is not None:
            own = Row(self.model, self.backend, self.routing, defect=measure.defect)
            row = self.by_defect.setdefault(measure.defect, own)
        row.measures.append((ranks, measure))

    @property
    def verdict(self) -> str:
        if self.stopped == "unusable" and self.measures:
            return "error"  # A backend that only some ranks can use does not run the layer.
        return self.stopped or ("wrong" if self._wrong_inputs() else "ok")

    def _wrong_inputs(self) -> list[str]:
        """A direct call's known defects are only shown. In any row of ours they count."""
        rows = [self] if self.backend == DIRECT else [self, *self.by_defect.values()]
        return [*dict.fromkeys(m.input for row in rows for _, m in row.measures if not m.ok)]

    @property
    def way(self) -> str:
        way = _way(self.backend, self.routing)
        way += f" ({_way(*self.chosen)})" if self.chosen else ""
        return f"{way}, {self.defect}" if self.defect else way

    def errors(self) -> tuple[float, float] | None:
        """The worst over all inputs and ranks."""
        pairs = [(each.error, each.row_error) for _, each in self.measures]
        return (max(pair[0] for pair in pairs), max(pair[1] for pair in pairs)) if pairs else None

    def time(self, tokens: int) -> float | None:
        """The slowest rank's."""
        times = (each.seconds for _, each in self.measures if each.tokens == tokens)
        return max(filter(None, times), default=None)

    def findings(self) -> list[str]:
        wrong = self._wrong_inputs()
        return [f"wrong on {', '.join(wrong)}"] * bool(wrong) + [*self.details]

    def to_dict(self) -> dict[str, Any]:
        def finite(value: float) -> float | None:
            return value if math.isfinite(value) else None

        backend, routing = self.chosen or (self.backend, self.routing)
        return {
            "backend": backend,
            "routing": routing,
            "verdict": self.verdict,
            "details": self.findings(),
            "caveats": self.caveats,
            "seconds": self.seconds,
            "cases": [
                {"tp_rank": ranks.tp_rank, "ep_rank": ranks.ep_rank, **each._asdict()}
                | {"error": finite(each.error), "row_error": finite(each.row_error)}
                for ranks, each in self.measures
            ],
            "defects": {name: row.to_dict() for name, row in self.by_defect.items()},
        }


def _way(backend: str, routing: str) -> str:
    has_several = backend in BACKENDS and len(BACKENDS[backend].routings) > 1
    return f"{backend} {routing}" if has_several else backend


def gather(
    supervisor: Supervisor,
    models: Sequence[Model],
    ranks: Sequence[Ranks],
    tokens: tuple[int, ...],
    direct: bool,
    autotune: bool,
    required: str | None,
) -> list[Row]:
    groups = [[Row(model, *way) for way in (*_WAYS, (DROP_IN, "auto"))] for model in models]
    # Direct calls come last, so that what they may overwrite cannot spoil another row.
    groups += [[Row(model, DIRECT, "native")] for model in models if direct]
    try:
        for group in groups:
            for rank in ranks:
                for row in (row for row in group if not row.stopped):
                    way, is_named = (row.backend, row.routing), row.routing == required
                    _extend(
                        row, supervisor, Task(row.model, rank, *way, tokens, autotune, is_named)
                    )
    finally:
        _show_progress(())
    return sorted((row for group in groups for row in group), key=lambda r: models.index(r.model))


def _extend(row: Row, supervisor: Supervisor, task: Task) -> None:
    ranks, step, start = task.ranks, "planning", time.perf_counter()
    rank = [f"TP rank {ranks.tp_rank}"] * (ranks.tp_size > 1)
    rank += [f"EP rank {ranks.ep_rank}"] * (ranks.ep_size > 1)
    for message in supervisor.run(task):
        if isinstance(message, Step):
            step = message.name
            _show_progress((row.model.name[-24:], row.way, *rank, step))
        elif isinstance(message, Measure):
            row.add(ranks, message)
        elif message.outcome == "bad input":
            raise InputError(message.details[0])
        elif message.outcome == "ran":
            row.caveats = tuple(dict.fromkeys(row.caveats + message.details))
            row.chosen = row.chosen or message.chosen
        else:
            where = "" if message.outcome == "unusable" else f"at {', '.join([step, *rank])}: "
            row.stopped = message.outcome
            row.details = tuple(where + text for text in message.details)
    row.seconds += time.perf_counter() - start


def _show_progress(parts: Iterable[str]) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{printable(', '.join(parts))[:79]}", end="", file=sys.stderr, flush=True)
