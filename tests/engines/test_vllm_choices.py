"""Each fallback that no small server reaches: vLLM's choice, without the plug-in and with it."""

import json
import re
import sys

import pytest

from fi_compat.versions import OLDEST
from tests.engines import models

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("_at_the_extremes", "_on_a_cpu")]

# By build and GPU, and then by case, what comes of it without the plug-in and with it.
CASES = {
    ("0.4.1", "b200"): {
        "sparse_mla": ("FLASHMLA_SPARSE FLASHINFER_MLA_SPARSE$", "FLASHMLA_SPARSE$"),
        "mla_prefill": ("TRTLLM_RAGGED", "(?!TRTLLM_RAGGED)[A-Z_]+$"),
        "mla_keys": ("ModuleNotFoundError: .*concat_ops", "PyTorch"),
        "mxfp8_linear": ("FlashInfer", "Marlin"),
        "named_attention": ("FLASHINFER", "SystemExit: --attention-backend=FLASHINFER asks for"),
    },
    ("0.4.1", "h100"): {
        "cutlass_moe": ("FlashInferExperts",) * 2,
        "cutlass_relu2": ("FlashInferExperts", "Triton"),
        "capped_moe": ("Triton",) * 2,
    },
    ("0.6.17", "h100"): {"cutlass_mxfp4": (".True", ".False, .*cutlass-descriptor-race")},
    ("0.6.18", "h100"): {"cutlass_mxfp4": (".True",) * 2},
    ("0.6.3", "b200"): {
        "bf16_moe": ("TrtLlm", "FlashInferExp"),
        "all_reduce": ("FlashInfer", "own"),
    },
    ("0.6.11", "b200"): {
        "all_reduce_fusion": ("True", "False"),
        "fused_operation": ("TypeError: .*weight_bias", "withdrawn"),
        "all_reduce": ("FlashInfer", "FlashInfer"),
    },
    ("0.6.16", "b200"): {
        "communication_module": ("TypeError: .*not subscriptable", "left out")
        if sys.version_info < (3, 12)
        else ("FlashInfer", "FlashInfer")
    },
    ("0.7.8", "b200"): {
        "sparse_mla": ("FLASHMLA_SPARSE FLASHINFER_MLA_SPARSE$",) * 2,
        "mla_prefill": ("TRTLLM_RAGGED",) * 2,
        "bf16_moe": ("TrtLlm",) * 2,
        "capped_moe": ("Triton",) * 2,
        "clamped_moe": ("FlashInferExperts",) * 2,
        "all_reduce_fusion": ("True",) * 2,
        "named_attention": ("FLASHINFER",) * 2,
    },
}


@pytest.fixture
def choose(environment, version, tmp_path, run_engine):
    if version != str(OLDEST):
        pytest.skip("each case brings its own build")
    models.write(models.MODELS["qwen3"], tmp_path)

    def choose(build, gpu, cases, **variables):
        job = {"build": build, "gpu": gpu, "cases": [*cases]}
        assert run_engine("run_vllm_choices", job, **variables).returncode == 0
        return json.loads((tmp_path / "outcome.json").read_text())

    return choose


@pytest.mark.parametrize(("build", "gpu"), CASES)
@pytest.mark.parametrize("mode", ["", "rebind"], ids=["without", "with"])
def test_what_vllm_chooses(choose, build, gpu, mode):
    cases = CASES[build, gpu]
    outcomes = choose(build, gpu, cases, FI_COMPAT_PLUGIN=mode)
    wrong = {c: outcomes[c] for c in cases if not re.match(cases[c][bool(mode)], outcomes[c])}
    assert not wrong


def test_the_compile_cache_s_key_holds_what_we_change(choose):
    def key(build, **variables):
        return choose(build, "h100", ["compile_cache_key"], **variables)["compile_cache_key"]

    keys = [
        key("0.7.8"),
        key("0.7.8", FI_COMPAT_PLUGIN=""),
        key("0.7.8", FI_COMPAT_PLUGIN="backend"),
        key("0.7.8", FI_COMPAT_BACKEND="triton"),
        key("0.4.1"),
    ]
    assert all(re.fullmatch("[0-9a-f]{64}", each) for each in keys)
    assert len(set(keys)) == len(keys)
    assert key("0.7.8") == keys[0]
