import pytest

from fi_compat.cli import main


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FI_COMPAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "100")


@pytest.fixture
def cli(capsys):
    """Run the command, and return its exit status, stdout and stderr."""
    return lambda *arguments: (main([*map(str, arguments)]), *capsys.readouterr())
