import json
import shlex
import shutil

import pytest
from markdown_it import MarkdownIt

from fi_compat import models, versions
from tests.cli.local_index import as_the_only_index
from tests.rig.matrix import PINS, ROOT
from tests.rig.releases import release
from tests.support.builds import copy_of, stamped


@pytest.fixture
def choose(cli):
    def run(builds, *flags):
        status, out, _ = cli("choose", *map(release, builds.split()), "--json", *flags)
        return status, json.loads(out)

    return run


@pytest.mark.parametrize(
    ("builds", "model", "best", "reason"),
    [
        ("0.6.6 0.6.7", "qwen3-next-80b", "0.6.7", "routes more of the models itself"),
        ("0.5.0 0.4.1", "qwen3-next-80b", "0.5.0", "fewer FlashInfer calls"),
        ("0.6.5 0.6.6", "qwen3-30b-a3b", "0.6.6", "newest of 2 equally good"),
        # The newer build is not always the better one.
        ("0.6.7 0.6.12", "llama4-scout", "0.6.7", "fewer remedies that slow long batches"),
        ("0.4.1", "qwen3-next-80b", "0.4.1", "the only sound build"),
    ],
)
def test_the_build_to_take_and_why(choose, builds, model, best, reason):
    status, printed = choose(builds, "--model", model)
    assert (status, printed["recommended"]) == (0, best)
    assert reason in printed["reason"]


def test_it_says_when_the_build_does_not_matter(choose):
    assert "any sound build will do" in choose("0.4.1 0.6.3", "--gpu", "h100")[1]["reason"]


def test_nothing_is_recommended_where_no_build_runs_the_models(choose):
    status, printed = choose("0.4.1 0.6.3", "--gpu", "a100")
    assert (status, printed["recommended"]) == (1, None)


def test_a_broken_build_is_never_recommended(cli, tmp_path):
    def gutted(name, text):
        return None if "core" in name else stamped("0.7.0")(name, text)

    builds = release("0.4.1"), copy_of("0.6.3", tmp_path, gutted)
    out = cli("choose", *builds, "--gpu", "h100")[1]
    assert out.startswith("Take 0.4.1")
    assert "Problems" in out


def test_the_known_releases_are_those_that_the_matrix_tests():
    assert [*versions.KNOWN] == [version for version in PINS if ".dev" not in version]


def test_without_builds_it_weighs_the_known_releases_with_no_download(cli, monkeypatch, tmp_path):
    with as_the_only_index(monkeypatch, tmp_path) as index:
        status, out, err = cli("choose", "--model", "qwen3-next-80b", "--json")
    assert (status, err, index.requests) == (0, "", [])
    assert [each["version"] for each in json.loads(out)["builds"]] == [*versions.KNOWN]


@pytest.mark.parametrize("count", [2, 11])
def test_the_table_fits_a_terminal_and_has_every_cell(cli, count):
    out = cli("choose", *map(release, versions.KNOWN[:count]))[1]
    rows = [line for line in out.splitlines() if line.startswith((*models.MODELS, "0."))]
    assert max(map(len, rows)) <= 100
    assert sum(row.count("trtllm ") for row in rows) == count * len(models.MODELS)


def test_markdown_marks_a_slow_remedy_and_links_its_defect(cli):
    out = cli("choose", release("0.6.12"), "--model", "llama4-scout", "--markdown")[1]
    assert out.startswith("**Take 0.6.12")
    assert "| trtllm external \\! |" in out
    assert "[paired-ctas-hang](https://github.com/flashinfer-ai/flashinfer/issues/3279)" in out


@pytest.mark.parametrize("version", ["0.4.1", "0.6.3", "0.7.8"])
def test_every_style_has_the_commands_that_the_manual_gives(cli, choose, version):
    install = choose(version)[1]["install"]
    lists = ["\n".join(lines) for tool in ("pip", "uv") for lines in install[tool].values()]
    assert all(each.endswith(f"flashinfer-python=={version}") for each in lists)
    text = "\n".join(map(str.strip, cli("choose", release(version))[1].splitlines()))
    assert all(each in text for each in lists)
    tokens = MarkdownIt().parse(cli("choose", release(version), "--markdown")[1])
    assert [each.content.strip() for each in tokens if each.type == "fence"] == lists
    manual = (ROOT / "docs/installing.md").read_text()
    assert "\n".join(install["pip"]["without_an_engine"]) in manual
    assert all(line in manual for line in install["pip"]["beside_an_engine"])


@pytest.mark.parametrize("folder", ["my wheels", "a;b #'$(touch x)`\n```"])
def test_a_file_that_the_user_named_stays_one_word(cli, tmp_path, folder):
    (tmp_path / folder).mkdir()
    wheel = tmp_path / folder / "flashinfer_python-0.6.3-py3-none-any.whl"
    shutil.move(
        shutil.make_archive(tmp_path / "made", "zip", copy_of("0.6.3", tmp_path / "b")), wheel
    )
    lines = json.loads(cli("choose", wheel, "--json")[1])["install"]["pip"]["beside_an_engine"]
    word = str(wheel) if folder == "my wheels" else wheel.as_uri()
    assert shlex.split(lines[-1]) == ["pip", "install", "--no-deps", word]


def test_a_build_that_no_index_has_gets_no_command(cli, tmp_path):
    folder = copy_of("0.6.3", tmp_path, stamped("0.6.3+mine"))
    assert json.loads(cli("choose", folder, "--json")[1])["install"] is None
    assert "pip install" not in cli("choose", folder)[1]


def test_it_says_when_the_build_needs_another_python(cli, tmp_path):
    def later(name, text):
        return text.replace("Requires-Python: <4.0,>=3.10", "Requires-Python: >=3.99")

    assert "needs Python" not in cli("choose", release("0.6.3"))[1]
    assert "It needs Python >=3.99" in cli("choose", copy_of("0.6.3", tmp_path, later))[1]
