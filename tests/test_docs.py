import re

import pytest

from docs import generate
from fi_compat.cli import main
from tests.rig.matrix import ROOT
from tests.rig.releases import release

README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_generated_tables_are_current():
    stale = [path.name for path, text in generate.pages() if path.read_text() != text]
    assert not stale, "run python -m docs.generate"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page):
    text, names = page.read_text(), {}
    for example in re.findall(r"```python\n(.*?)```", text, re.S):
        exec(example, names)
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists()


def test_the_readme_shows_real_report_output(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    command, shown = re.search(
        r"```console\n\$ fi-compat (.*?)\n(.*?)\.\.\.\n```", README, re.S
    ).groups()
    arguments = command.split()
    arguments[arguments.index("--flashinfer") + 1] = str(release("0.4.1"))
    assert main(arguments) == 0
    assert shown.split("\n", 1)[1] in capsys.readouterr().out


def test_ci_runs_the_readme_s_test_command():
    (command,) = re.findall(r"(?m)^\.venv/bin/pip install -e .*nox.*", README)
    assert command in (ROOT / ".ci" / "run").read_text().replace(" --quiet --no-compile", "")
