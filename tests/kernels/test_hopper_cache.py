"""The compiled Hopper kernel on disk. Mocks stand for the compiler."""

import multiprocessing
import shutil
from unittest import mock

import pytest

import fi_compat as fc

pytest.importorskip("triton")
CODE = bytes(range(256)) * 400


@pytest.fixture
def cached(tmp_path, monkeypatch):
    from fi_compat.kernels.sm90 import cache

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return cache.cached


@pytest.mark.parametrize(
    "damage",
    [lambda whole: b"", lambda whole: whole[:-1], lambda whole: whole[:900] + b"?" + whole[901:]],
    ids=["empty", "cut short", "one byte"],
)
def test_a_damaged_file_is_compiled_again_and_replaced(damage, cached, tmp_path):
    compile = mock.Mock(return_value=CODE)
    assert cached("a", compile) == cached("a", compile) == CODE
    assert compile.call_count == 1
    (path,) = tmp_path.glob("*/*.bin")
    path.write_bytes(damage(path.read_bytes()))
    assert cached("a", compile) == cached("a", compile) == CODE
    assert compile.call_count == 2


def test_another_kernels_file_is_not_taken(cached, tmp_path):
    cached("a", lambda: b"first")
    (first,) = tmp_path.glob("*/*.bin")
    cached("b", lambda: b"second")
    (second,) = set(tmp_path.glob("*/*.bin")) - {first}
    shutil.copy(first, second)
    assert cached("b", lambda: b"second") == b"second"


def test_a_read_only_cache_is_read_and_otherwise_warned_of(cached):
    cached("a", lambda: CODE)
    with mock.patch("os.mkdir", side_effect=OSError(30, "Read-only file system")):
        assert cached("a", mock.Mock(side_effect=AssertionError)) == CODE
        with pytest.warns(fc.FiCompatWarning, match="Read-only.*TRITON_CACHE_DIR"):
            assert cached("b", lambda: b"new") == b"new"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_ranks_may_start_at_once(cached, tmp_path):
    fork = multiprocessing.get_context("fork")
    together = fork.Barrier(4, timeout=60)

    def compile():
        together.wait()
        return CODE

    def start():
        assert all(cached("a", compile) == CODE for _ in range(20))

    ranks = [fork.Process(target=start) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert len([path for path in tmp_path.rglob("*") if path.is_file()]) == 1


def test_a_change_of_source_options_or_compiler_is_compiled_anew(cached, tmp_path, monkeypatch):
    from fi_compat.kernels.sm90 import driver, kernel

    copy = shutil.copytree(kernel.SOURCE.parent, tmp_path / "source")
    monkeypatch.setattr(kernel, "SOURCE", copy / kernel.SOURCE.name)
    monkeypatch.setattr(driver, "compile_file", compile := mock.Mock(return_value=(CODE, "")))
    monkeypatch.setattr(driver, "compiler_version", version := mock.Mock(return_value=(13, 0)))

    def compilations(**options):
        kernel.compiled.__wrapped__(mock.Mock(options=lambda: list(options)))
        return compile.call_count

    assert (compilations(), compilations(), compilations(other=1)) == (1, 1, 2)
    version.return_value = 13, 1
    assert compilations() == 3
    (copy / "fp4/decoding.cuh").write_text("")
    assert compilations() == 4
