"""vLLM's own MoE layers with FI_COMPAT_PLUGIN=rebind, where its call loses a value of theirs."""

import json

import pytest

from tests.engines.run_vllm_routings import LAYERS, TOKENS

_VARIABLES = {"VLLM_USE_FUSED_MOE_GROUPED_TOPK": "0"}  # vLLM's router, in PyTorch.
_ASKED = {"VLLM_USE_FLASHINFER_MOE_FP8": "1", "VLLM_USE_FLASHINFER_MOE_FP4": "1"}


@pytest.mark.thorough
@pytest.mark.usefixtures("_on_a_cpu")
def test_each_layer_computes_its_own_routing(run_engine, engine, version, tmp_path):
    names, refused, variables = [*LAYERS], [], _VARIABLES
    if engine.version == "0.11.2":  # It takes FlashInfer only when asked, and never routes for it.
        refused = ["softmax with a factor", "softmax in groups", "sigmoid, not renormalised"]
        variables = variables | _ASKED
    if engine.version == "0.11.2" or version == "0.4.1":
        # That vLLM's per-tensor call is for Llama 4 alone. On that build it needs Triton and a GPU.
        names.remove("groups, per tensor")
    assert run_engine("run_vllm_routings", {"layers": names}, **variables).returncode == 0
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    print(*outcome.items(), sep="\n")
    for name in names:
        if name in refused:
            assert "Unset VLLM_USE_FLASHINFER_MOE_FP8" in outcome[name]["refusal"]
            continue
        assert outcome[name].get("calls"), name
        overall, row, judged = outcome[name]["errors"]
        limits = (0.16, 0.25) if LAYERS[name].model.format == "nvfp4" else (0.08, 0.15)
        assert judged == TOKENS, name
        assert overall <= limits[0], name
        assert row <= limits[1], name
