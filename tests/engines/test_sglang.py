"""SGLang's FP8 MoE runner with FI_COMPAT_PLUGIN=rebind, against the oracle."""

import torch

from fi_compat.versions import NEWEST
from tests.engines.models import MODELS


def _is_right(format, overall, row):
    limits = (0.16, 0.25) if format == "nvfp4" else (0.08, 0.15)
    return overall <= limits[0] and row <= limits[1]


def test_its_runners(run_engine, version, tmp_path):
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
    for (format, way), errors in routings.items():
        assert _is_right(format, *errors), (format, way)

    _assert_limits_hold(torch.load(tmp_path / "limits.pt"))


def _assert_limits_hold(outcomes):
    print(*outcomes.items(), sep="\n")
    for way in ("from logits", "pre-routed"):
        assert "--moe-runner-backend triton" in outcomes.pop(("static", "gpt-oss's", way))[0]
    for method in ("trtllm", "Marlin"):
        assert "Serve the model in FP8" in outcomes.pop(("mxfp4", "low cap", method))[0]
    assert len(outcomes) == 24
    for (format, *_), (mended, as_published) in outcomes.items():
        assert _is_right(format, *mended)
        assert as_published[0] > 0.5
