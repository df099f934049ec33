import re

import pytest

from docs import generate
from fi_compat.cli import main
from fi_compat.cli.engines import naming
from fi_compat.engines import engine
from tests.engines import wheels
from tests.rig.matrix import ROOT, Engine

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_tables_are_current():
    stale = [path.name for path, text in generate.pages() if path.read_text() != text]
    assert not stale, "run python -m docs.generate"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    text, names = page.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, names)
    for target, anchor in re.findall(r"\]\((?!http)([^)#\n]*)(?:#([^)]+))?\)", text):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


SESSIONS = [
    found
    for page in PAGES
    for found in re.findall(r"```console\n\$ \S*fi-compat (.*?)\n(.*?)```", page.read_text(), re.S)
]


def _from_the_rig(name, version):
    return engine.at(wheels.python_of(Engine(name, version)))[0]


@pytest.mark.parametrize(("command", "shown"), SESSIONS, ids=[command for command, _ in SESSIONS])
def test_output_that_is_shown_is_real(capsys, monkeypatch, command, shown):
    """A line of `...` stands for any lines. An engine is read from the rig's cache."""
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setattr(naming, "_release", _from_the_rig)
    arguments = [re.sub(r"flashinfer_python-([\d.]+\d).*", r"\1", each) for each in command.split()]
    assert main(arguments) == 0
    shown, printed = (
        re.sub(r"\) at\s+\S+", ")", text) for text in (shown, capsys.readouterr().out)
    )
    assert re.fullmatch(re.escape(shown).replace(re.escape("...\n"), "(?s:.*)"), printed)


@pytest.mark.parametrize("command", ["choose", "report", "diff", "check", "verify"])
def test_every_flag_is_in_the_manual(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    flags = set(re.findall(r"--[a-z]+", capsys.readouterr().out)) - {"--help"}
    assert flags <= set(re.findall(r"--[a-z]+", (ROOT / "docs" / "cli.md").read_text()))
