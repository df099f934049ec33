"""Draws docs/builds.svg from the planner: each model on each build, directly and through us."""

from fi_compat import models, plan
from fi_compat.backends.trtllm import support
from fi_compat.backends.trtllm.direct import forecast, outcome_of
from fi_compat.spec import gpus
from fi_compat.versions.trtllm.defect import Call
from fi_compat.versions.trtllm.defects import affecting
from fi_compat.versions.trtllm.remedies import Action

# Each outcome's colour, sign and meaning. The signs serve where the colours cannot be told apart.
OUTCOMES = {
    "right": ("#cfe8dc", "", "right"),
    "external": ("#cfe8dc", "e", "right, with our router"),
    "rare": ("#fbe3a1", "~", "wrong on rare input"),
    "hangs": ("#f2b279", "h", "reported to hang"),
    "wrong": ("#b8382c", "&#215;", "wrong, with no error"),
    "raises": ("#c9ccd1", "!", "raises an error"),
}

_LEFT_IN_PLACE = (Action.OUTSIDE_UNLESS_NAMED,)
_B200 = gpus.named("b200")

_CELL, _ROW, _LEFT, _TOP, _GAP = 50, 22, 64, 76, 30


def direct(build, spec):
    """What the call that `verify --direct` makes would do."""
    return forecast(build, _B200, spec).outcome


def through_us(build, spec):
    chosen = plan.choose(build, _B200, spec, "trtllm")
    if chosen.backend is None:
        return "raises"
    call = Call(build, spec, support.recipe_of(chosen.assessment).from_logits)
    left = outcome_of(affecting(call, *_LEFT_IN_PLACE))
    return "external" if (left, chosen.routing) == ("right", "external") else left


def _text(x, y, words, anchor="middle", size=11, style=""):
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" font-size="{size}"{style}>{words}</text>'


def _cell(x, y, outcome, width=_CELL):
    colour, sign, _ = OUTCOMES[outcome]
    box = f'<rect x="{x + 1}" y="{y + 1}" width="{width - 2}" height="{_ROW - 2}" fill="{colour}"/>'
    ink = ' fill="#fff"' * (outcome == "wrong")
    return box + (_text(x + width // 2, y + 15, sign, size=13, style=ink) if sign else "")


def svg(builds, columns):
    """`builds` maps versions to features, and `columns` model names to two lines of heading."""
    panel, bottom = _CELL * len(columns), _TOP + _ROW * len(builds)
    width, height = _LEFT + 2 * panel + _GAP + 16, bottom + 72
    parts = [f'<rect width="{width}" height="{height}" fill="#fff"/>']
    parts += [
        _text(_LEFT - 8, _TOP + _ROW * i + 15, name, "end", 12) for i, name in enumerate(builds)
    ]
    for left, title, judge in (
        (_LEFT, "Calling FlashInfer directly", direct),
        (_LEFT + panel + _GAP, "Through fi_compat", through_us),
    ):
        parts.append(_text(left + panel // 2, 26, title, size=15, style=' font-weight="bold"'))
        for column, (model, heading) in enumerate(columns.items()):
            x, spec = left + _CELL * column, models.named(model)
            for line, words in enumerate(heading):
                parts.append(_text(x + _CELL // 2, _TOP - 21 + 13 * line, words, size=10))
            for row, build in enumerate(builds.values()):
                parts.append(_cell(x, _TOP + _ROW * row, judge(build, spec)))
    x = _LEFT
    for outcome, (_, _, meaning) in OUTCOMES.items():
        parts += [
            _cell(x, bottom + 16, outcome, 26),
            _text(x + 31, bottom + 31, meaning, "start", 12),
        ]
        x += 54 + 6 * len(meaning)
    note = (
        "Drawn from the planner, which reads each release's source. Nothing has run on Blackwell."
    )
    parts.append(_text(_LEFT, bottom + 59, note, "start", style=' fill="#59636e"'))
    head = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="Helvetica, Arial, sans-serif" fill="#1f2328">'
    )
    return "\n".join([head, *parts, "</svg>\n"])
