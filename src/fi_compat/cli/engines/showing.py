"""An engine's verdict as text and as JSON, alone or beside that on another build."""

from collections.abc import Iterator
from typing import Any

from fi_compat.cli.document import Grid, Part, Section, Sentence, by_model
from fi_compat.cli.engines.verdict import Row, Verdict

NOT_CHECKED = (
    "the values of arguments, the kernels themselves, and whether the engine's other packages fit",
    "what only options turn on, such as speculative decoding, LoRA or a quantised KV cache",
    "kinds of layer that Qwen3, Qwen3-Next, DeepSeek and Llama 4 do not have",
)


def headline(verdict: Verdict) -> str:
    pair = f"{verdict.engine.title} on FlashInfer {verdict.build.version}"
    if verdict.unjudged_because:
        return f"{verdict.engine.title} is not judged: {verdict.unjudged_because}."
    if verdict.refusals:
        return f"{pair} does not start."
    rows = verdict.all_rows
    count = len({row.part for row in rows if row.outcome == "fallback" and row.fails_without})
    how = f", with {count} fallback{'s' * (count > 1)} that the plug-in applies" * bool(count)
    if not verdict.needs_the_plug_in:
        return f"{pair} runs."
    return f"{pair} runs{how}. It needs FI_COMPAT_PLUGIN=rebind."


def in_brief(verdict: Verdict) -> str:
    if verdict.unjudged_because or verdict.refusals:
        return "not judged" if verdict.unjudged_because else "does not start"
    return f"falls back for {', '.join(verdict.fallbacks)}" if verdict.fallbacks else "runs"


def parts(verdict: Verdict, with_refusals: bool = True) -> Iterator[Part]:
    yield Sentence(headline(verdict))
    if not verdict.rows:
        return
    about: dict[tuple[str, ...], list[str]] = {}
    for model, rows in verdict.rows.items():
        for row in rows:
            about.setdefault(_cells(row), []).append(model)
    order = [*dict.fromkeys(row.part for row in verdict.all_rows)]
    differ = any(len(names) < len(verdict.rows) for names in about.values())
    grid = [("Part", "Without the plug-in", "With it", "Works from", *["Models"] * differ)]
    for cells, names in sorted(about.items(), key=lambda pair: order.index(pair[0][0])):
        listed = "all" if len(names) == len(verdict.rows) else ", ".join(names)
        grid.append((*cells, *[listed] * differ))
    yield Grid(grid)
    yield Section("Why it does not start", verdict.refusals * with_refusals)
    reasons = {
        model: [f"{row.part}: {row.reason}" for row in rows if row.reason and not row.refusal]
        for model, rows in verdict.rows.items()
    }
    yield by_model("Why", reasons)
    yield Section("Not checked", NOT_CHECKED)


def _cells(row: Row) -> tuple[str, ...]:
    works = "up to " * row.is_too_new + row.works_on if row.works_on else "-"
    return row.part, row.without, row.with_plug_in, works


def to_dict(verdict: Verdict) -> dict[str, Any]:
    is_judged = not verdict.unjudged_because
    return {
        "name": verdict.engine.name,
        "version": verdict.engine.version,
        "runs": not verdict.refusals if is_judged else None,
        "runs_without_plug_in": not verdict.needs_the_plug_in if is_judged else None,
        "not_checked": [*NOT_CHECKED] if is_judged else [verdict.unjudged_because],
        "models": [
            {"name": model, "parts": [row._asdict() for row in rows]}
            for model, rows in verdict.rows.items()
        ],
    }
