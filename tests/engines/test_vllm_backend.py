"""vLLM with FI_COMPAT_PLUGIN=backend and `--moe-backend fi_compat`, against the oracle."""

import dataclasses
import json
import re

import pytest

from fi_compat.versions import NEWEST
from tests.engines.models import MODELS
from tests.engines.vllm_runs import GRAPHS

OURS = {"moe_backend": "fi_compat"}
_IN_FP8, _IN_NVFP4 = (0.08, 0.15), (0.16, 0.25)
# Against the weights as they were before we rounded them, so that rounding counts too.
_ROUNDED_TWICE = 0.1, 0.18


@pytest.fixture
def _with_a_registry(engine):
    if engine.version in ("0.11.2", "0.20.2"):
        pytest.skip("this vLLM has no registry of MoE backends")


@pytest.fixture(params=["trtllm", "triton"])
def backend(request, level, environment):
    if request.param == "triton":
        if level != "hopper":
            pytest.skip("needs a GPU")
        environment["FI_COMPAT_BACKEND"] = "triton"
    return request.param


def _assert_within(errors, limits=_IN_FP8):
    assert errors[0] <= limits[0]
    assert errors[1] <= limits[1]


@pytest.mark.usefixtures("_with_a_registry")
def test_single_layers(run_engine, backend, tmp_path):
    """One process runs them all, since it takes longer to start than they take to run."""
    routings = [(128, 8), (384, 8), (512, 10)] * (backend == "trtllm")
    job = {"weigh": ["block", "nvfp4"], "count calls": routings}
    done = run_engine("run_vllm_layers", job, FI_COMPAT_PLUGIN="backend")
    assert done.returncode == 0
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    print(json.dumps(outcome, indent=1))

    for name, layer in outcome["layers"].items():
        _assert_within(layer["errors"], _IN_NVFP4 if layer["format"] == "nvfp4" else _IN_FP8)
        assert layer["backend"] == layer["backend of prepare"], name
    for name in job["weigh"]:
        assert outcome["layers"][name]["backend"] == backend
        assert outcome["layers"][name]["growth"] < 0.1, "a second copy of the weights is kept"
    for errors in outcome["cases"].values():
        _assert_within(errors)
    for each in outcome["calls"].values():
        _assert_within(each["errors"])
        assert 0 < each["calls"][0] <= each["calls"][1]
        assert each["padding"] == 0

    for name, layer in outcome["at load"].items():
        assert "was quantised at load" in layer["refit"]
        for *errors, from_the_floats in layer["errors"]:
            _assert_within(errors)
            assert from_the_floats < (0.3 if name == "mxfp4" else _ROUNDED_TWICE[0])
    for errors in outcome["rounded twice"]:
        _assert_within(errors, _ROUNDED_TWICE)

    parted = outcome["scales that part"]
    if parted["backend"] == "trtllm":
        assert "whose limit needs one for both" in parted["refusal"]
    else:
        _assert_within(parted["errors"], _IN_NVFP4)
    refused = {name: why for name, why in outcome["all-to-all"].items() if why != "none"}
    assert "send tokens between ranks" in refused.pop("passthrough")
    grouped = {"deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched", "moonep"}
    assert refused.keys() == grouped
    assert all("delivers tokens grouped by expert" in why for why in refused.values())
    for cause, message in outcome["refusals"].items():
        assert message.startswith("UnsupportedError: --moe-backend fi_compat cannot run")
        assert f"its {cause}" in message
    assert outcome["unquantised"] == "UnquantizedFusedMoEMethod"
    assert "vLLM chooses its own kernel for those" in done.stdout


@pytest.mark.thorough
@pytest.mark.usefixtures("_with_a_registry")
def test_deepseek_v41_loads_as_vllms_model_computes(run_engine, level, tmp_path):
    if level == "hopper":
        pytest.skip("this compares arithmetic on a CPU")
    assert run_engine("run_vllm_families", {}).returncode == 0
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    print(outcome)
    text, images = outcome["errors"]
    assert max(text, images) < 0.005
    assert outcome["ours"] == outcome["theirs"]


@pytest.mark.thorough
@pytest.mark.usefixtures("_at_the_extremes")
@pytest.mark.parametrize("name", ["qwen3-next-experts", "deepseek", "llama4", "gpt-oss"])
def test_models(generate, name, backend, version):
    if backend == "trtllm" and version != str(NEWEST) and name in ("llama4", "gpt-oss"):
        pytest.skip("this build leaves it to Triton")
    # With one expert 128 wide, rounding the input to FP8 alone takes a row of Llama 4 to 0.16.
    model = dataclasses.replace(MODELS[name], inner=512) if name == "llama4" else MODELS[name]
    log, _ = generate(model, backend, enforce_eager=True, **OURS)
    assert re.search(r"moe +\| +2 \| fi_compat ", log), "vLLM's table names another backend"


@pytest.mark.thorough
@pytest.mark.usefixtures("_at_the_extremes")
@pytest.mark.parametrize("mode", ["layerwise", "direct"])
def test_dummy_weights_and_a_reload(generate, backend, mode, level, tmp_path):
    """Under graphs, only values that changed in place can show."""
    options = OURS | ({"compilation_config": GRAPHS} if level == "hopper" else {})
    variables = {"VLLM_RELOAD_MODE": mode}
    log, _ = generate(MODELS["qwen3"], backend, variables=variables, load_format="dummy", **options)
    assert ("direct reload" in log) == (mode == "direct")


@pytest.mark.thorough
@pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")
@pytest.mark.parametrize(
    ("expert_parallel", "inner", "share"),
    [(False, 256, "256 x 128"), (False, 384, "256 x 256"), (True, 256, "(64 here)")],
)
def test_two_workers(generate, expert_parallel, inner, share):
    """Of three blocks, each rank gets two, and the second rank's last is padding."""
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    log, _ = generate(dataclasses.replace(MODELS["qwen3"], inner=inner), **options, **OURS)
    assert log.count(share) == 2
