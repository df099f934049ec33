"""`vllm serve --moe-backend fi_compat` as deployments run it: refitted, and on several ranks."""

import contextlib
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.engines import models, verdicts, vllm_servers
from tests.engines.vllm_servers import PROMPTS

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("_as_a_backend")]

FIRST = models.MODELS["qwen3"]
SECOND = dataclasses.replace(FIRST, revision=1)
TWO_RANKS = "--data-parallel-size", 2, "--enable-expert-parallel", "--api-server-count", 1


class Deployment:
    def __init__(self, server, folder, ranks):
        self.server, self._folder, self._ranks = server, folder, ranks

    def call(self, method, model=None):
        folder = self._folder / "second" if model is SECOND else self._folder
        self.server.ask("/collective_rpc", {"method": method, "args": [str(folder)]})

    def answers_as(self, model):
        """Ask every rank at once, and hold its blocks to the oracle. Return the ranks' reports."""

        def ask(rank):
            return [vllm_servers.complete(self.server, each, rank) for each in PROMPTS[rank:]]

        self.call("report")
        with ThreadPoolExecutor() as pool:
            answers = list(pool.map(ask, range(self._ranks)))
        self.call("report")
        reports = [torch.load(self._folder / f"rank-{rank}.pt") for rank in range(self._ranks)]
        for rank, report in enumerate(reports):
            assert verdicts.blocks_are_right(model, report["blocks"])
            assert verdicts.answers_are_right(model, PROMPTS[rank:], answers[rank])
        return reports


@pytest.fixture
def deploy(engine, environment, tmp_path):
    (tmp_path / "second").mkdir()
    models.write(FIRST, tmp_path)
    models.write(SECOND, tmp_path / "second")

    @contextlib.contextmanager
    def deploy(*options, ranks=1, backend="trtllm"):
        options += "--moe-backend", "fi_compat", "--no-enable-prefix-caching"
        options += "--worker-extension-cls", "tests.engines.vllm_trainer.Trainer"
        variables = {"FI_COMPAT_PLUGIN": "backend", "VLLM_SERVER_DEV_MODE": "1"}
        variables |= {"FI_COMPAT_BACKEND": backend, "RIG_GPUS": str(ranks)}
        with vllm_servers.running(engine, environment | variables, tmp_path, *options) as server:
            server.wait_until_healthy()
            assert server.listening_on() == {"127.0.0.1"}
            assert f"backend {backend}" in server.log
            yield Deployment(server, tmp_path, ranks)

    return deploy


@pytest.mark.parametrize("backend", ["trtllm", "triton"])
def test_refits(deploy, backend, level):
    """On a GPU this is under torch.compile and captured graphs, and vLLM really sleeps."""
    on_a_gpu = level == "hopper"
    if backend == "triton" and not on_a_gpu:
        pytest.skip("needs a GPU")
    with deploy(*["--enable-sleep-mode"] * on_a_gpu, backend=backend) as deployment:
        deployment.answers_as(FIRST)
        for method, model in (("refit", SECOND), ("reload_from", FIRST)):
            deployment.call(method, model)
            deployment.answers_as(model)
        if on_a_gpu:
            assert "Graph capturing finished" in deployment.server.log
            for sleep, method, model in ((1, None, FIRST), (2, "refit", SECOND)):
                deployment.server.ask(f"/sleep?level={sleep}", {})
                deployment.server.ask("/wake_up", {})
                if method:
                    deployment.call(method, model)
                deployment.answers_as(model)


@pytest.mark.usefixtures("_on_a_cpu")
def test_quantisation_at_load(deploy):
    with deploy("--quantization-config", {"moe": "fp8_per_tensor"}) as deployment:
        assert "per-tensor FP8 layer" in deployment.server.log
        deployment.answers_as(FIRST)
        deployment.call("reload_from", SECOND)
        deployment.answers_as(SECOND)


@pytest.mark.usefixtures("_on_a_cpu")
def test_data_and_expert_parallelism(deploy):
    with deploy(*TWO_RANKS, ranks=2) as deployment:
        deployment.answers_as(FIRST)
        assert deployment.server.log.count("128 experts (64 here)") == 2
        assert "Using MoEPrepareAndFinalizeNaiveDPEPModular" in deployment.server.log


@pytest.mark.usefixtures("_on_a_cpu")
@pytest.mark.parametrize("in_the_background", [False, True], ids=["sync", "async"])
def test_rebalancing(deploy, in_the_background):
    eplb = {"num_redundant_experts": 16, "window_size": 4, "step_interval": 8}
    eplb |= {"use_async": in_the_background, "communicator": "torch_gloo"}
    with deploy(*TWO_RANKS, "--enable-eplb", "--eplb-config", eplb, ranks=2) as deployment:
        first = torch.arange(144).remainder(128).view(2, 72)
        for _ in range(4):
            placement = deployment.answers_as(FIRST)[0]["placement"].view(FIRST.layers, 2, 72)
            arrived = [(~torch.isin(now[0], first[0])).sum() for now in placement]
            if min(arrived) > 8:
                break
        print("experts that came to the first rank, by layer:", *map(int, arrived))
        assert min(arrived) > 8
        deployment.answers_as(FIRST)
        if not in_the_background:  # There it might be refused, while experts are under way.
            deployment.call("refit", SECOND)
            deployment.answers_as(SECOND)
