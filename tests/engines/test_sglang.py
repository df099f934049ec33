"""SGLang's FP8 MoE runner with FI_COMPAT_PLUGIN=rebind, against the oracle."""

import torch

from fi_compat.versions import NEWEST
from tests.engines.models import MODELS


def test_qwen3(run_engine, version, tmp_path):
    done = run_engine("run_sglang", {})
    assert done.returncode == 0
    results = torch.load(tmp_path / "results.pt")
    assert len(results) == 8
    for (name, way), (tensors, native_calls) in results.items():
        overall, row, judged = MODELS[name].errors(0, *tensors)
        print(f"{name}, {way}: error {overall:.3f}, worst of {judged} rows {row:.3f}")
        assert native_calls > 0
        assert judged == len(tensors[0])
        assert overall <= 0.08
        assert row <= 0.15
    assert f"backend trtllm (FlashInfer {version})" in done.stdout
    assert "unchecked" not in done.stdout
    assert ("autotuning: each rank by itself" in done.stdout) == (version != str(NEWEST))
