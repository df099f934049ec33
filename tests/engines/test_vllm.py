"""vLLM's `LLM.generate` with FI_COMPAT_PLUGIN=rebind: every MoE block against the oracle."""

import dataclasses
import json

import pytest
import torch

from fi_compat.versions import NEWEST, OLDEST
from tests.engines import models
from tests.engines.models import MODELS
from tests.rig.matrix import ENGINES

# 44 tokens of prompts, and five more steps for each of the four.
TOKENS = 64
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [4]}


@pytest.fixture
def start(run_engine, engine, level, tmp_path):
    def start(model, variables=None, **options):
        models.write(model, tmp_path)
        workers = options.get("tensor_parallel_size", 1)
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": str(int(workers > 1)), **(variables or {})}
        also_told = []
        if engine.version == "0.11.2":  # Its own way to ask for FlashInfer's trtllm kernels.
            variables |= {
                "VLLM_USE_FLASHINFER_MOE_FP8": "1",
                "VLLM_FLASHINFER_MOE_BACKEND": "latency",
            }
            also_told = ["quantization.fp8"]
        if level == "hopper":
            variables["VLLM_USE_FLASHINFER_SAMPLER"] = "0"
        return run_engine("run_vllm", {"options": options, "also_told": also_told}, **variables)

    return start


@pytest.fixture
def generate(start, tmp_path):
    """Return the engine's log and each worker's report, having checked the numbers."""

    def generate(model, **options):
        done = start(model, **options)
        assert done.returncode == 0
        outcome = json.loads((tmp_path / "outcome.json").read_text())
        assert [len(each) for each in outcome["tokens"]] == [6] * 4
        reports = [torch.load(path) for path in sorted(tmp_path.glob("rank-*.pt"))]
        assert len(reports) == options.get("tensor_parallel_size", 1)
        assert len(reports) == 1 or not outcome["front_end_imported_flashinfer"]
        limits = (0.16, 0.25) if model.format == "nvfp4" else (0.08, 0.15)
        for report in reports:
            assert report["native_calls"] > 0
            assert set(report["listening"]) <= {"127.0.0.1", "::1"}
            assert [len(rows) for rows in report["blocks"]] == [TOKENS] * models.LAYERS
            for layer, rows in enumerate(report["blocks"]):
                parts = rows.split([model.hidden, model.count, model.hidden], 1)
                overall, row, judged = model.errors(layer, *parts)
                print(f"block {layer}: error {overall:.3f}, worst of {judged} rows {row:.3f}")
                assert judged > TOKENS // 2
                assert overall <= limits[0]
                assert row <= limits[1]
        assert "unchecked" not in done.stdout
        return done.stdout, reports

    return generate


@pytest.fixture
def _at_the_extremes(engine, version):
    newest_vllm = max(each.release for each in ENGINES if each.name == "vllm")
    if engine.release < newest_vllm or version not in (str(OLDEST), str(NEWEST)):
        pytest.skip("runs in the newest vLLM, on the oldest and the newest FlashInfer")


@pytest.fixture
def _on_a_cpu(level):
    if level == "hopper":
        pytest.skip("runs at the python level")


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next"])
def test_qwen3(generate, name, engine, version):
    model = MODELS[name]
    log, (report,) = generate(model, enforce_eager=True)
    assert (
        report["tuned"] or version == "0.4.1" or "tuner-needs-logits" in log
    )  # 0.4.1 tunes only FP4.
    (line,) = (line for line in log.splitlines() if f"layer of {model.count} experts" in line)
    assert f"backend trtllm (FlashInfer {version})" in line
    if engine.version in ("0.11.2", "0.35.0"):
        attention_fails = engine.version == "0.35.0" and version != str(NEWEST)
        assert ("Set VLLM_USE_FLASHINFER_SAMPLER=0" in log) == attention_fails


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


@pytest.mark.parametrize("name", ["qwen3", "qwen3-next"])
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


def test_the_founding_pair_fails_without_the_plug_in(start, engine, version):
    if (engine.version, version) != ("0.11.2", "0.4.1"):
        pytest.skip("only for vLLM 0.11.2 on FlashInfer 0.4.1")
    done = start(MODELS["qwen3"], {"FI_COMPAT_PLUGIN": ""})
    assert done.returncode != 0
    assert "fi_compat" not in done.stdout.replace("/fi_compat/", "")
    assert "trtllm_fp8_block_scale_moe" in done.stdout
    assert "no kernel for this tile" in done.stdout
