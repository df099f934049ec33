import json
import os
import shutil

import pytest

from fi_compat.cli import sources
from tests.cli.samples import sample
from tests.rig.releases import release
from tests.support.builds import copy_of, features_of

REPORT = sample("schema_1").read_text()


def test_a_report_saved_by_the_first_release_is_a_side(cli):
    sides = sample("schema_1"), release("0.6.7")
    status, out, _ = cli("diff", *sides, "--model", "qwen3-next-80b", "--json")
    (model,) = json.loads(out)["models"]
    assert (status, model["old"]["routing"], model["new"]["routing"]) == (0, "external", "native")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_saved_report_gives_back_the_build(cli, tmp_path, encoding):
    out = cli("report", "--flashinfer", release("0.6.3"), "--gpu", "h100", "--json")[1]
    (tmp_path / "saved").write_text(out, encoding, newline="\r\n")
    assert sources.load(str(tmp_path / "saved")) == features_of("0.6.3")


def test_a_path_comes_before_a_version(tmp_path, monkeypatch):
    copy_of("0.6.3", tmp_path / "0.5.0")
    monkeypatch.chdir(tmp_path)
    assert sources.load("0.5.0").version == "0.6.3"


def altered(**fields):
    report = json.loads(REPORT)
    return json.dumps(report | {"flashinfer": report["flashinfer"] | fields})


BAD_REPORTS = {
    "has schema 2": REPORT.replace('"schema": 1', '"schema": 2'),
    "cannot be read as a JSON report": REPORT[:500],
    "maximum recursion": "[" * 100_000,
    "no schema number": '{"model_type": "qwen3_moe"}',
    "no `flashinfer` object": sample("diff_schema_1").read_text(),
    "`parameters` is missing": '{"schema": 1, "flashinfer": {"status": "ok", "version": "0.6.3"}}',
    "`limits` is missing or altered": altered(limits={"TopK": [[128]]}),
    "`markers` is missing or altered": altered(markers={"zero-block-nan": "false"}),
    "`required` is missing": altered(required={}),
    "`limits` is": altered(limits={"TopK": [[0, 0]]}),
    "`parameters` is": altered(parameters={}),
}


def assert_refused(cli, source, message):
    status, out, err = cli("diff", source, "installed")
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


@pytest.mark.parametrize("message", BAD_REPORTS)
def test_a_bad_report_gets_one_line(cli, tmp_path, message):
    (tmp_path / "report.json").write_text(BAD_REPORTS[message])
    assert_refused(cli, tmp_path / "report.json", message)


@pytest.mark.parametrize("format", ["zip", "gztar"])
@pytest.mark.parametrize("lost", [4, 50_000])
def test_a_truncated_archive_gets_one_line(cli, tmp_path, format, lost):
    archive = shutil.make_archive(tmp_path / "cut", format, copy_of("0.4.1", tmp_path / "in"))
    os.truncate(archive, os.path.getsize(archive) - lost)
    assert_refused(cli, archive, "download it again")


@pytest.mark.parametrize(
    ("source", "message"),
    [("lates", "Did you mean 'latest'?"), ("", "does not exist"), ("./0.6.3", "does not exist")],
)
def test_what_is_neither_path_nor_version(cli, source, message):
    assert_refused(cli, source, message)
