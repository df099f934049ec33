"""The packaged record of each published release. tests/rig holds it to every pinned build."""

import json

import pytest

from fi_compat import versions
from fi_compat.cli.sources import download
from fi_compat.engines import history
from fi_compat.probing import records
from tests.cli.local_index import as_the_only_index
from tests.engines import wheels
from tests.rig.matrix import Engine
from tests.rig.releases import CACHE
from tests.scripts.record_releases import STALE, as_published, stale_fields

RECORDED = [*map(str, records.by_version())]


def test_both_records_cover_the_same_releases_and_every_known_one():
    assert history.releases() == RECORDED, f"{STALE} and `python -m tests.engines.record_history`"
    assert {*versions.KNOWN} <= {*RECORDED}, STALE


def test_the_record_is_what_the_probe_finds_in_each_release_at_hand():
    at_hand = {"0.6.3", *(each for each in RECORDED if (CACHE / "builds" / each).exists())}
    stale = {each: fields for each in at_hand if (fields := stale_fields(each, as_published(each)))}
    assert not stale, STALE


@pytest.mark.parametrize(
    "command",
    [("report", "--flashinfer", "0.4.1"), ("diff", "0.5.2", "0.6.3"), ("choose", "0.6.3")],
    ids=lambda command: command[0],
)
def test_a_release_on_record_gives_its_files_json_with_no_download(
    cli, command, monkeypatch, tmp_path
):
    vllm = wheels.python_of(Engine("vllm", "0.36.0"))
    flags = "--gpu", "b200", "--model", "qwen3-next-80b", "--tp", 2, "--engine", vllm, "--json"
    by_path = [as_published(word) if word in RECORDED else word for word in command]
    status, expected, _ = cli(*by_path, *flags)
    for path in {*by_path} - {*command}:
        expected = expected.replace(f'"location": {json.dumps(str(path))}', '"location": null')
    assert '"runs": true' in expected
    with as_the_only_index(monkeypatch, tmp_path) as index:
        assert cli(*command, *flags) == (status, expected, "")
    assert not index.requests
    assert not download.cache().exists()
