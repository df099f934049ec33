"""SGLang's server with only FI_COMPAT_PLUGIN set, asked over HTTP, beside the table's forecast."""

import re

import pytest

from fi_compat.versions import NEWEST
from tests.engines import models, servers, sglang_configs, sglang_servers, verdicts
from tests.engines.models import MODELS
from tests.engines.sglang_servers import PROMPTS

pytestmark = pytest.mark.usefixtures("_on_a_cpu")

_KERNELS = {
    "sampler": "_sampling_from_",
    "attention": "trtllm_batch_",
    "bf16 linear layers": "mm_bf16",
}


@pytest.fixture
def serve(environment, tmp_path):
    """Return the server's log, its answers and its tapes. Raise Failed if it gives no answer."""

    def serve(model, *options, **variables):
        models.write(model, tmp_path)
        with sglang_servers.running(environment | variables, tmp_path, *options) as server:
            server.wait_until_healthy()
            assert server.listening_on() == {"127.0.0.1"}
            server.take_tapes()
            answers = [sglang_servers.complete(server, prompt) for prompt in PROMPTS]
            return server.log, answers, server.take_tapes()

    return serve


@pytest.mark.parametrize("name", [pytest.param("qwen3", marks=pytest.mark.thorough), "qwen3-next"])
def test_it_serves_as_forecast(serve, name, engine, version, environment, tmp_path):
    model = MODELS[name]
    log, answers, tapes = serve(model)
    assert all(len(rows) >= sglang_servers.TOKENS for rows in tapes["blocks"])
    assert verdicts.blocks_are_right(model, tapes["blocks"])
    assert verdicts.answers_are_right(model, PROMPTS, answers)

    deployment = sglang_configs.deployment(name, "b200")
    findings = sglang_configs.judge(engine, version).findings(deployment)
    fallbacks = [each for each in findings if each.outcome(deployment) == "fallback"]
    assert verdicts.fallbacks_in(log) == {each.decision.part for each in fallbacks}
    verdict, rows = verdicts.forecast(engine, version, tmp_path, environment)
    assert verdict["runs"]
    assert verdict["runs_without_plug_in"] == (not any(each.failure for each in findings))
    assert verdicts.fallbacks_in(log) == {p for p in rows if rows[p]["outcome"] == "fallback"}
    for finding in fallbacks:
        assert log.count(finding.line()) == 1
    fitting = {each.decision.part for each in findings if not each.mismatches}
    for part, kernel in _KERNELS.items():
        assert any(kernel in function for function in tapes["other_calls"]) == (part in fitting)

    assert tapes["native_calls"] > 0
    assert f"{model.count} experts, top-{model.rule.top_k}: trtllm, " in log
    assert re.search(rf"Ready: SGLang {engine.version} on FlashInfer {version}\. .* added \d", log)
    assert "still calls FlashInfer directly" not in log


@pytest.mark.parametrize("name", ["qwen3", pytest.param("qwen3-next", marks=pytest.mark.thorough)])
def test_without_the_plug_in_it_does_as_forecast(serve, name, engine, version, tmp_path):
    model, deployment = MODELS[name], sglang_configs.deployment(name, "b200")
    findings = sglang_configs.judge(engine, version).findings(deployment)
    failures = [each for each in findings if each.failure]
    if not failures:
        log, answers, tapes = serve(model, FI_COMPAT_PLUGIN="")
        assert verdicts.blocks_are_right(model, tapes["blocks"])
        assert verdicts.answers_are_right(model, PROMPTS, answers)
        assert "go through fi_compat" not in log
        return
    with pytest.raises(servers.Failed):
        serve(model, FI_COMPAT_PLUGIN="")
    # What ended it must be one of those failures, and no gap in our stand-ins.
    error = re.findall(r"(?m)^\w+Error: .*", (tmp_path / "server.log").read_text())[-1]
    names = [each.mismatches[0].use.name.removeprefix("flashinfer.") for each in failures]
    assert any(re.search(rf"[.']{part}'", error) for name in names for part in name.split("."))


def test_a_named_choice_is_refused_before_the_model_loads(serve, engine, version, tmp_path):
    findings = sglang_configs.judge(engine, version).findings(
        sglang_configs.deployment("qwen3", "b200")
    )
    if not any(each.failure for each in findings if each.decision.part == "attention"):
        pytest.skip("this build has it")
    with pytest.raises(servers.Failed, match="ended with status 1"):
        serve(MODELS["qwen3"], "--attention-backend", "trtllm_mha")
    log = (tmp_path / "server.log").read_text()
    assert "--attention-backend=trtllm_mha asks for FlashInfer's attention, but" in log
    assert "Remove that setting, or install FlashInfer 0.6.15." in log
    assert "Load weight" not in log


@pytest.mark.thorough
def test_the_summary_waits_for_the_layers_when_nothing_is_tuned(serve, version):
    if version != str(NEWEST):
        pytest.skip("one build shows it")
    log, _, _ = serve(MODELS["qwen3"], "--disable-flashinfer-autotune")
    assert len(re.findall("  MoE .*: trtllm, ", log)) == 1
    assert "autotuning:" not in log
