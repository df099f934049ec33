"""`vllm serve` on an H100, where it takes FlashInfer's CUTLASS MoE. Only the plug-in is set."""

import dataclasses

import pytest
from packaging.version import Version

from tests.engines import models, servers, verdicts, vllm_servers
from tests.engines.models import MODELS
from tests.engines.test_vllm_deployment import TWO_RANKS, Deployment
from tests.engines.test_vllm_server import assert_right, serve  # noqa: F401

pytestmark = pytest.mark.usefixtures("_on_a_cpu")

PER_TENSOR = dataclasses.replace(MODELS["qwen3"], format="static")
# By RIG_CUTLASS, what the worker's summary then says. The second is a GPU without Triton.
WAYS = {"ours": "reference, external routing", "flashinfer": "FlashInfer's CUTLASS MoE"}


@pytest.fixture(autouse=True)
def _on_an_h100(environment):
    environment["RIG_GPU"] = "h100"


@pytest.mark.thorough
@pytest.mark.parametrize("way", WAYS)
def test_one_rank(serve, way, engine):  # noqa: F811
    model = MODELS["qwen3"] if engine.version == "0.11.2" else PER_TENSOR
    log, answers, tapes = serve(model, RIG_CUTLASS=way)
    assert_right(model, answers, tapes)
    assert f"128 experts, top-8: {WAYS[way]}" in log


@pytest.mark.thorough
def test_without_the_plug_in_the_oldest_build_fails(serve, engine, version, tmp_path):  # noqa: F811
    if version != "0.4.1":
        pytest.skip("later builds take the call")
    model = MODELS["qwen3"] if engine.version == "0.11.2" else PER_TENSOR
    with pytest.raises(servers.Failed):  # FlashInfer's sampler would fail before the experts do.
        serve(model, FI_COMPAT_PLUGIN="", VLLM_USE_FLASHINFER_SAMPLER="0")
    assert "cannot import name 'ActivationType'" in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize("way", ["ours", pytest.param("flashinfer", marks=pytest.mark.thorough)])
def test_expert_parallelism(way, engine, environment, tmp_path):
    if engine.release < Version("0.35.0"):
        pytest.skip("the stand-in for NCCL fits the later releases")
    model = MODELS["qwen3-next"]
    models.write(model, tmp_path)
    options = *TWO_RANKS, "--worker-extension-cls", "tests.engines.vllm_trainer.Trainer"
    variables = {"VLLM_SERVER_DEV_MODE": "1", "RIG_GPUS": "2", "RIG_CUTLASS": way}
    with vllm_servers.running(engine, environment | variables, tmp_path, *options) as server:
        server.wait_until_healthy()
        assert server.listening_on() == {"127.0.0.1"}
        Deployment(server, tmp_path, 2).answers_as(model)
        assert server.log.count(f"512 experts, top-10: {WAYS[way]}") == 2
    _, rows = verdicts.forecast(
        engine, environment["RIG_FLASHINFER"], tmp_path, environment, "--ep", "2"
    )
    assert rows["CUTLASS MoE"]["with_plug_in"] == "triton"
