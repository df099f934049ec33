"""SGLang's FP8 MoE runner with FI_COMPAT_PLUGIN=rebind, against the oracle."""

import torch

from fi_compat.versions import NEWEST
from tests.engines.models import MODELS


def test_qwen3_and_llama4(run_engine, version, tmp_path):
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

    routings = torch.load(tmp_path / "routings.pt")
    print(*routings.items(), sep="\n")
    assert "--moe-runner-backend triton" in routings.pop(("static", "top-4"))
    assert len(routings) == 7
    for (format, way), (overall, row) in routings.items():
        limits = (0.16, 0.25) if format == "nvfp4" else (0.08, 0.15)
        assert overall <= limits[0], (format, way)
        assert row <= limits[1], (format, way)
