"""What a command has to say, in parts that can be laid out for a terminal or as Markdown."""

import html
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from fi_compat.cli.text import paragraph, printable, table


class Facts(NamedTuple):
    pairs: Sequence[tuple[str, str]]


class Grid(NamedTuple):
    rows: Sequence[Sequence[str]]
    """The first is the heading."""


class Section(NamedTuple):
    """Left out when it has no items."""

    title: str
    items: Sequence[str]


class Sentence(NamedTuple):
    text: str


class Commands(NamedTuple):
    """Lines to be pasted into a shell, so they are neither wrapped nor escaped."""

    title: str
    lines: Sequence[str]


class Links(NamedTuple):
    """Only Markdown has them. Left out when there are none."""

    label: str
    addresses: Mapping[str, str | None]
    """By the text to show. The addresses are our own, never a file's."""


class Folded(NamedTuple):
    """Markdown shows only the title, until it is clicked."""

    title: str
    parts: Sequence["Part"]


Part = Facts | Grid | Section | Sentence | Commands | Links | Folded

_LABEL_WIDTH = 12
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$!]|(?<![^\W_])_|_(?![^\W_])|(?<= )#(?=#*$)")
# Characters that, at the start of a line, would make it a heading, a list or a rule.
_OPENING = re.compile(r"^(\d+(?=[.)](?: |$))|(?=[-+#]))")
# GitHub makes links or emoji of these even when they are escaped, though not inside code.
_LINKED = re.compile(r"(\S*(?:://|www\.|@|#\d|GH-\d|:[a-z+][\w+-]*:)\S*)", re.IGNORECASE)


def by_model(title: str, texts: Mapping[str, Iterable[str]]) -> Section:
    """Give each text once, with the models that it is about unless that is all of them."""
    about: dict[str, list[str]] = {}
    for model, lines in texts.items():
        for line in lines:
            about.setdefault(line, []).append(model)
    items = [
        line if len(names) == len(texts) else f"{line} [{', '.join(names)}]"
        for line, names in about.items()
    ]
    return Section(title, items)


def as_text(parts: Iterable[Part]) -> str:
    return "\n\n".join(filter(None, ("\n".join(_text_lines(part)) for part in parts)))


def _text_lines(part: Part) -> Iterator[str]:
    match part:
        case Facts(pairs):
            yield from (paragraph(text, label.ljust(_LABEL_WIDTH)) for label, text in pairs)
        case Grid(rows):
            yield from table(rows)
        case Section(title, items) if items:
            yield printable(title)
            yield from (paragraph(item, "  - ") for item in items)
        case Sentence(text):
            yield paragraph(text)
        case Commands(title, lines):
            yield printable(title)
            yield from (f"  {printable(line)}" for line in lines)
        case Folded(_, parts):
            yield as_text(parts)


def as_markdown(parts: Iterable[Part]) -> str:
    return "\n\n".join(filter(None, ("\n".join(_markdown_lines(part)) for part in parts)))


def _markdown_lines(part: Part) -> Iterator[str]:
    match part:
        case Facts(pairs):
            yield from (f"- **{label}:** {literal(text)}" for label, text in pairs)
        case Grid([heading, *rows]):
            lines = [f"| {' | '.join(map(literal, row))} |" for row in (heading, *rows)]
            yield from (lines[0], "|" + " --- |" * len(heading), *lines[1:])
        case Section(title, items) if items:
            yield f"### {literal(title)}\n"
            yield from (f"- {literal(item)}" for item in items)
        case Sentence(text):
            yield f"**{literal(text)}**"
        case Commands(title, lines):
            yield from (f"{literal(title)}:\n", "```sh", *map(printable, lines), "```")
        case Links(label, addresses) if addresses:
            links = (f"[{literal(t)}]({at})" if at else literal(t) for t, at in addresses.items())
            yield f"{label}: {', '.join(links)}"
        case Folded(title, parts) if inside := as_markdown(parts):
            summary = html.escape(printable(title))
            yield f"<details><summary>{summary}</summary>\n\n{inside}\n\n</details>"


def literal(text: str) -> str:
    """Spell text so that Markdown shows it as it is: no markup, HTML, link or mention."""
    pieces = _LINKED.split(printable(text).strip())
    escaped = "".join(
        _code(piece) if index % 2 else _MARKUP.sub(r"\\\g<0>", piece)
        for index, piece in enumerate(pieces)
    )
    return _OPENING.sub(r"\1\\", escaped)


def _code(word: str) -> str:
    # Not even code protects a bar from a table, so bars and backticks stay outside it.
    return re.sub(r"([`|\\])|[^`|\\]+", lambda m: f"\\{m[1]}" if m[1] else f"`{m[0]}`", word)
