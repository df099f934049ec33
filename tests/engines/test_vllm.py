"""vLLM's `LLM.generate` with FI_COMPAT_PLUGIN=rebind: every MoE block against the oracle."""

import dataclasses
import json

import pytest
import torch

from fi_compat.versions import OLDEST
from tests.engines import models
from tests.engines.models import MODELS
from tests.engines.vllm_runs import GRAPHS

pytestmark = pytest.mark.thorough


@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
@pytest.mark.parametrize("name", ["deepseek", "llama4", "nvfp4"])
def test_other_routings_and_formats(generate, name):
    generate(MODELS[name], enforce_eager=True)


@pytest.mark.usefixtures("_at_the_extremes")
@pytest.mark.parametrize("name", ["qwen3", "deepseek"])
def test_dummy_weights_and_a_reload_give_what_a_direct_load_gives(generate, name, level, tmp_path):
    graphs = {"compilation_config": GRAPHS} if level == "hopper" else {}
    runs = []
    for load_format in ("auto", "dummy"):
        log, (report,) = generate(MODELS[name], load_format=load_format, **graphs)
        assert "backend trtllm" in log
        runs.append(
            (json.loads((tmp_path / "outcome.json").read_text())["tokens"], report["blocks"])
        )
    (tokens, blocks), (tokens_after, blocks_after) = runs
    assert tokens_after == tokens
    assert all(map(torch.equal, blocks_after, blocks))


@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
@pytest.mark.parametrize(
    ("expert_parallel", "share"),
    [(False, "128 experts, softmax top-8, 256 x 128"), (True, "(64 here)")],
)
def test_two_workers(generate, expert_parallel, share):
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    log, _ = generate(MODELS["qwen3-wide"], **options)
    assert log.count(share) == 2


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next-experts"])
def test_cuda_graphs(generate, name, level):
    if level != "hopper":
        pytest.skip("needs a GPU")
    _, (report,) = generate(MODELS[name], compilation_config=GRAPHS)
    # Only the prompts went through Python, in at most two calls a layer. The rest were replays.
    assert report["native_calls"] <= 2 * models.LAYERS


@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
@pytest.mark.parametrize(
    ("format", "lacking"),
    [("mxfp8", "MXFP8 kernel"), ("nvfp4", "NVFP4 kernel for a hidden size of 256")],
)
def test_vllm_is_not_led_to_a_kernel_that_the_build_lacks(start, version, format, lacking):
    if version != str(OLDEST):
        pytest.skip("the newest build has them all")
    model = dataclasses.replace(MODELS["nvfp4"], format=format, hidden=256)
    done = start(model, {"VLLM_LOGGING_LEVEL": "DEBUG"})
    assert f"FlashInfer {version} has no {lacking}" in done.stdout
    assert "layer of 32 experts" not in done.stdout
