"""Whatever the command prints of a user's text stays text, on both streams."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
from markdown_it import MarkdownIt

from fi_compat.cli import document
from tests.checkpoints import writing
from tests.rig.releases import release
from tests.support.builds import copy_of, stamped

CONTROLS = "a\x1b[2J\x1b]0;t\x07\r\x08\x9b\u202e\u2028"
ODD = f"{CONTROLS}\udcff\nFORGED <b>*x*"


def assert_plain(*printed):
    for text in printed:
        assert text.replace("\n", "").isprintable(), text
        assert not any(line.startswith("FORGED") for line in text.splitlines())


@pytest.mark.parametrize(
    ("statement", "status"),
    [
        ("warnings.warn(text)", 0),
        ("logging.getLogger('other').warning('%s', text)", 0),
        ("print(text.partition(chr(10))[0], file=sys.stderr)", 0),
        ("raise OSError(text) from ValueError(text)", 1),
    ],
)
def test_what_other_code_prints(statement, status):
    program = (
        "import logging, sys, warnings\n"
        "from fi_compat import cli, models\n"
        f"def resolve(_, text={ODD!a}):\n    {statement}\n    sys.exit()\n"
        "cli.report.add_to = lambda add: add('report').set_defaults(run=resolve)\n"
        "sys.exit(cli.main(['report']))"
    )
    environment = os.environ | {"PYTHONIOENCODING": "utf-8"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=environment)
    assert done.returncode == status
    assert rb"a\x1b[2J" in done.stderr
    assert_plain(done.stderr.decode())


@pytest.mark.parametrize("style", [(), ("--markdown",), ("--json",)])
@pytest.mark.parametrize("command", ["report --flashinfer", "choose", "diff"])
def test_odd_paths_and_versions(cli, config, tmp_path, command, style):
    (tmp_path / ODD).mkdir()
    model = config().rename(tmp_path / ODD / "config.json")
    build = copy_of("0.6.3", tmp_path / ODD, stamped(f"{CONTROLS[:5]}<b>*x*"))
    builds = [build] * (2 if command == "diff" else 1)
    status, out, err = cli(*command.split(), *builds, "--gpu", "b200", "--model", model, *style)
    assert status in (0, 1)
    assert "Traceback" not in err
    assert_plain(out, err)
    if style == ("--json",):
        assert json.dumps(str(model))[1:-1] in json.dumps(json.loads(out))
    if style == ("--markdown",):
        html = MarkdownIt("commonmark").enable("table").render(out)
        assert "&lt;b&gt;*x*" in html
        assert "<b>" not in html


@pytest.mark.parametrize("shard", [ODD, "x" * 5000, "\0", "\ud800"], ids=range(4))
def test_odd_names_in_a_checkpoint(cli, tmp_path, shard):
    import torch

    stored = writing.floats(torch.ones(2, 256, 128), torch.ones(2, 128, 128))
    folder = writing.save(tmp_path, *stored).rename(tmp_path.with_name(tmp_path.name + ODD))
    arguments = "check", "--flashinfer", release("0.6.3"), "--gpu", "h100", "--model", folder
    _, out, err = cli(*arguments)
    assert "Traceback" not in err
    assert_plain(out, err)

    for each in folder.glob("model*"):
        each.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {ODD: shard}}))
    status, out, err = cli(*arguments)
    assert (status, "Download it" in err) == (1, True)
    assert_plain(out, err)


@pytest.mark.parametrize("arguments", [(ODD,), ("report", f"--{ODD}"), ("report", "--gpu", ODD)])
def test_a_wrong_call_is_one_line(cli, arguments):
    status, out, err = cli(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert_plain(err)


@pytest.mark.parametrize("text", ["<b>*x*</b> #", "1.", ":tada:", "a\nFORGED"])
def test_titles_are_text_too(text):
    parts = document.Section(text, [text]), document.Commands(text, ["ls"])
    parts = [document.Folded(text, parts)]
    assert_plain(document.as_text(parts), markdown := document.as_markdown(parts))
    html = MarkdownIt("commonmark").render(markdown)
    shown = text.replace("<", "&lt;").replace(">", "&gt;").replace("\n", r"\n")
    assert html.count(shown) == 4
    assert html.count("<code>:tada:</code>") == 3 * (text == ":tada:")


def test_an_install_command_survives_a_narrow_encoding(cli, tmp_path):
    wheel = tmp_path / "模" / "flashinfer_python-0.6.3-py3-none-any.whl"
    wheel.parent.mkdir()
    shutil.move(shutil.make_archive(tmp_path / "a", "zip", copy_of("0.6.3", tmp_path / "b")), wheel)
    lines = cli("choose", wheel)[1].encode("ascii", "backslashreplace").decode().splitlines()
    assert {shlex.split(line)[-1] for line in lines if "--no-deps" in line} == {wheel.as_uri()}
