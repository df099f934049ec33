import json

import pytest

from fi_compat.cli import main


@pytest.fixture(autouse=True)
def _own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FI_COMPAT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("COLUMNS", "100")
    monkeypatch.setenv("FLASHINFER_CUBINS_REPOSITORY", str(tmp_path / "no-server"))


@pytest.fixture
def cli(capsys):
    """Run the command, and return its exit status, stdout and stderr."""

    def run(*arguments):
        try:
            status = main([*map(str, arguments)])
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def config(tmp_path):
    """Write Qwen3-30B's config.json with these changes, and return its path."""

    def write(**changes):
        sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_hidden_layers": 48}
        routing = {"num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
        path = tmp_path / "config.json"
        path.write_text(json.dumps({"model_type": "qwen3_moe"} | sizes | routing | changes))
        return path

    return write
