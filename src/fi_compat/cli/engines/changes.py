"""What a change of build does to the engines that serve one model."""

from collections.abc import Iterable, Iterator

from fi_compat.cli.engines.verdict import Row, Verdict

Pairs = Iterable[tuple[Verdict, Verdict]]
"""Each engine on the old build, and on the new one."""


def worse(pairs: Pairs, model: str, is_direct: bool) -> Iterator[str]:
    """`is_direct`: without the plug-in."""
    return (text for step, text in _steps(pairs, model, is_direct) if step > 0)


def better(pairs: Pairs, model: str, is_direct: bool) -> Iterator[str]:
    return (text for step, text in _steps(pairs, model, is_direct) if step < 0)


def _steps(pairs: Pairs, model: str, is_direct: bool) -> Iterator[tuple[int, str]]:
    for old, new in pairs:
        earlier = {row.part: row for row in old.rows.get(model, ())}
        for row in new.rows.get(model, ()):
            before = earlier.get(row.part, row)
            was, now = (each.without if is_direct else each.with_plug_in for each in (before, row))
            because = f", because: {row.reason}" * bool(row.reason)
            text = f"{new.engine.title}'s {row.part} goes from {was} to {now}{because}"
            yield _rank(row, is_direct) - _rank(before, is_direct), text


def _rank(row: Row, is_direct: bool) -> int:
    if row.fails_without if is_direct else row.outcome == "refused":
        return 2
    return int(row.outcome == "fallback")
