"""Fixtures that start vLLM on a small model, and hold every MoE block to the oracle."""

import json

import pytest
import torch

from fi_compat.versions import NEWEST, OLDEST
from tests.engines import models, verdicts
from tests.rig.matrix import ENGINES

# 44 tokens of prompts, and five more steps for each of the four.
TOKENS = 64
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}


@pytest.fixture
def start(run_engine, tmp_path):
    def start(model, variables=None, **options):
        models.write(model, tmp_path)
        workers = options.get("tensor_parallel_size", 1)
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(workers > 1)), **(variables or {})}
        if options.get("moe_backend") == "fi_compat":
            variables = {"FI_COMPAT_PLUGIN": "backend"} | variables
        return run_engine("run_vllm", {"options": options}, **variables)

    return start


@pytest.fixture
def generate(start, tmp_path):
    """Return the engine's log and each worker's report, having checked the numbers."""

    def generate(model, backend="trtllm", **options):
        done = start(model, **options)
        assert done.returncode == 0
        outcome = json.loads((tmp_path / "outcome.json").read_text())
        assert [len(each) for each in outcome["tokens"]] == [6] * 4
        reports = [torch.load(path) for path in sorted(tmp_path.glob("rank-*.pt"))]
        assert len(reports) == options.get("tensor_parallel_size", 1)
        assert len(reports) == 1 or not outcome["front_end_imported_flashinfer"]
        for report in reports:
            assert (report["native_calls"] > 0) == ("backend trtllm" in done.stdout)
            assert set(report["listening"]) <= {"127.0.0.1", "::1"}
            assert [len(rows) for rows in report["blocks"]] == [TOKENS] * models.LAYERS
            assert verdicts.blocks_are_right(model, report["blocks"])
        assert f"backend {backend}" in done.stdout
        assert "unchecked" not in done.stdout
        return done.stdout, reports

    return generate


@pytest.fixture
def _at_the_extremes(engine, version, level):
    vllms = (each for each in ENGINES if each.name == "vllm" and (each.hopper or level != "hopper"))
    newest_vllm = max(each.release for each in vllms)
    if engine.release < newest_vllm or version not in (str(OLDEST), str(NEWEST)):
        pytest.skip("runs in the newest vLLM, on the oldest and the newest FlashInfer")


@pytest.fixture
def _as_a_backend(engine, version):
    if engine.version in ("0.11.2", "0.20.2"):
        pytest.skip("this vLLM has no registry of MoE backends")
    if version not in (str(OLDEST), str(NEWEST)):
        pytest.skip("runs on the oldest and the newest FlashInfer")


@pytest.fixture
def _on_a_cpu(level):
    if level == "hopper":
        pytest.skip("runs at the python level")
