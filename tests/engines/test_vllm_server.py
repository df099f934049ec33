"""`vllm serve` with only FI_COMPAT_PLUGIN set, beside the command line's forecast."""

import re

import pytest

from tests.engines import models, servers, verdicts, vllm_servers
from tests.engines.models import MODELS
from tests.engines.vllm_servers import PROMPTS, STEPS

_TOKENS = sum(len(prompt) + STEPS - 1 for prompt in PROMPTS)
_IN_FLASHINFERS_PARTS = (
    r'File ".*(flashinfer|trtllm|gdn|kernel_warmup|rig/model).*\n(.*\n){1,2}.*\w+Error: '
)
_KERNELS = {
    "sampler": "_sampling_from_",
    "GDN prefill": "chunk_gated_delta_rule",
    "attention": "trtllm_batch_",
}


@pytest.fixture
def serve(engine, environment, tmp_path):
    """Return the server's log, its answers and its tapes. Raise Failed if it gives no answer."""
    if engine.version == "0.11.2":  # It takes FlashInfer's MoE only when asked to.
        environment["VLLM_USE_FLASHINFER_MOE_FP8"] = "1"

    def serve(model, *options, **variables):
        models.write(model, tmp_path)
        with vllm_servers.running(engine, environment | variables, tmp_path, *options) as server:
            server.wait_until_healthy()
            assert server.listening_on() == {"127.0.0.1"}
            server.take_tapes()
            answers = [vllm_servers.complete(server, prompt) for prompt in PROMPTS]
            return server.log, answers, server.take_tapes()

    return serve


def _log(folder):
    return (folder / "server.log").read_text()


def assert_right(model, answers, tapes):
    assert [len(rows) for rows in tapes["blocks"]] == [_TOKENS] * model.layers
    assert verdicts.blocks_are_right(model, tapes["blocks"])
    assert verdicts.answers_are_right(model, PROMPTS, answers)


@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize("name", ["qwen3", "qwen3-next"])
def test_it_serves_as_forecast(serve, name, engine, version, environment, tmp_path):
    model = MODELS[name]
    log, answers, tapes = serve(model)
    assert_right(model, answers, tapes)

    verdict, rows = verdicts.forecast(engine, version, tmp_path, environment)
    assert verdict["runs"]
    fallbacks = {part for part, row in rows.items() if row["outcome"] == "fallback"}
    assert verdicts.fallbacks_in(log) == fallbacks
    for part in fallbacks:
        (line,) = re.findall(rf"\[fi_compat\] {part}: .*", log)
        assert rows[part]["reason"] in line
        assert line.endswith(f"FlashInfer {rows[part]['works_on']}.")
    for part, kernel in _KERNELS.items():
        is_called = any(kernel in function for function in tapes["other_calls"])
        assert is_called == (part in rows.keys() - fallbacks), part

    backend, routing = rows["MoE"]["with_plug_in"].partition(",")[0].split()
    assert backend == "trtllm"
    assert tapes["native_calls"] > 0
    # 0.4.1 tunes only FP4.
    assert tapes["tactics_tried"] or version == "0.4.1" or "tuner-needs-logits" in log
    assert f"{model.count} experts, top-{model.rule.top_k}: trtllm, {routing} routing" in log
    assert re.search(rf"Ready: vLLM {engine.version} on FlashInfer {version}\. .* added \d", log)


@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize("name", ["qwen3", pytest.param("qwen3-next", marks=pytest.mark.thorough)])
def test_without_the_plug_in_it_does_as_forecast(
    serve, name, engine, version, environment, tmp_path
):
    model = MODELS[name]
    try:
        _, _, tapes = serve(model, FI_COMPAT_PLUGIN="")
        is_right = verdicts.blocks_are_right(model, tapes["blocks"])
    except servers.Failed:
        is_right = False
        # What ended it must be a call to FlashInfer, and no gap in our stand-ins.
        assert re.search(_IN_FLASHINFERS_PARTS, _log(tmp_path))
    verdict, _ = verdicts.forecast(engine, version, tmp_path, environment)
    assert verdict["runs_without_plug_in"] == is_right


@pytest.mark.thorough
@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize("name", ["qwen3", "qwen3-next"])
def test_vllm_0_11_serves_on_its_own_experts(serve, name, engine):
    if engine.version != "0.11.2":
        pytest.skip("later releases take FlashInfer's by default")
    log, answers, tapes = serve(MODELS[name], VLLM_USE_FLASHINFER_MOE_FP8="0")
    assert_right(MODELS[name], answers, tapes)
    assert "MoE        the engine's own kernels" in log


@pytest.mark.thorough
@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
@pytest.mark.parametrize("options", [(), ("--moe-backend", "fi_compat")], ids=["auto", "ours"])
def test_the_backend_mode_steers_alike(serve, options, engine, version, environment, tmp_path):
    model = MODELS["qwen3-next"]
    log, answers, tapes = serve(model, *options, FI_COMPAT_PLUGIN="backend")
    assert_right(model, answers, tapes)
    _, rows = verdicts.forecast(engine, version, tmp_path, environment)
    assert verdicts.fallbacks_in(log) == {p for p in rows if rows[p]["outcome"] == "fallback"}


@pytest.mark.thorough
@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize(
    ("pair", "part", "name", "error"),
    [
        (("0.36.0", "0.4.1"), "sampler", "qwen3", "cannot import name 'BatchPrefillWithCausal"),
        (("0.36.0", "0.4.1"), "GDN prefill", "qwen3-next", "No module named 'flashinfer.gdn_pre"),
        (("0.36.0", "0.6.11"), "GDN prefill", "qwen3-next", "unexpected keyword argument 'use_cp'"),
    ],
)
def test_each_fallback_is_needed(serve, pair, part, name, error, engine, version, tmp_path):
    if (engine.version, version) != pair:
        pytest.skip("another pair shows it")
    with pytest.raises(servers.Failed):
        serve(MODELS[name], RIG_UNSTEERED=part)
    assert error in _log(tmp_path)


@pytest.mark.thorough
@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize(
    ("pair", "error"),
    [
        (("0.11.2", "0.4.1"), None),
        (("0.11.2", "0.5.3"), "takes 19 arguments, and got 18"),
        (("0.11.2", "0.6.3"), "Error"),
        (("0.20.2", "0.5.3"), "unexpected keyword argument 'o_data_type'"),
        (("0.20.2", "0.6.3"), None),
    ],
)
def test_attention_on_a_machine_without_cubins(serve, pair, error, engine, version, tmp_path):
    """There vLLM leaves the trtllm attention for FlashInfer's wrappers, which fit fewer builds."""
    if (engine.version, version) != pair:
        pytest.skip("another pair shows it")
    model, offline = MODELS["qwen3"], {"VLLM_HAS_FLASHINFER_CUBIN": "0"}
    log, answers, tapes = serve(model, **offline)
    assert_right(model, answers, tapes)
    assert ("attention" in verdicts.fallbacks_in(log)) == bool(error)
    assert ("run" in tapes["other_calls"]) != bool(error)
    if error:
        with pytest.raises(servers.Failed):
            serve(model, RIG_UNSTEERED="attention", **offline)
        assert re.search(rf"in (fast_plan_decode|build)\n(?s:.*){error}", _log(tmp_path))


@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
def test_a_named_choice_is_refused_before_the_model_loads(serve, version, tmp_path):
    if version != "0.4.1":
        pytest.skip("this build has it")
    with pytest.raises(servers.Failed, match="ended with status 1"):
        serve(MODELS["qwen3-next"], "--gdn-prefill-backend", "flashinfer")
    log = _log(tmp_path)
    assert "--gdn-prefill-backend=flashinfer asks for FlashInfer's GDN prefill, but" in log
    assert "Remove that setting, or install FlashInfer 0.7.3." in log
    assert "EngineCore" not in log


@pytest.mark.parametrize("mode", ["rebind", "backend"])
def test_compiled_and_again_from_the_cache(serve, mode, level, version, tmp_path):
    if (level, version) != ("hopper", "0.4.1"):
        pytest.skip("needs a GPU, and a build whose other kernels vLLM passes over")
    model, options = MODELS["qwen3-next"], ("--moe-backend", "fi_compat") * (mode == "backend")
    variables = {"FI_COMPAT_PLUGIN": mode, "VLLM_CACHE_ROOT": str(tmp_path / "cache")}
    runs = [serve(model, *options, **variables) for _ in range(2)]
    for log, answers, tapes in runs:
        assert_right(model, answers, tapes)
        assert verdicts.fallbacks_in(log) == {"sampler", "GDN prefill"}
        assert "512 experts, top-10: trtllm, external routing" in log
        assert "Graph capturing finished" in log
    loaded = [bool(re.search("Directly load", log)) for log, _, _ in runs]
    assert loaded == [False, True]
    assert runs[0][1] == runs[1][1]
