"""SGLang's FP8 MoE runner with FI_COMPAT_PLUGIN=rebind, against the oracle."""

import pytest
import torch

from fi_compat.versions import NEWEST
from tests.engines.models import MODELS


def test_qwen3(run_engine, version, tmp_path):
    done = run_engine("run_sglang", {"tune": True})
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
    is_old = version != str(NEWEST)
    assert ("--attention-backend triton" in done.stdout) == is_old
    assert ("Each rank tunes by itself" in done.stdout) == is_old


@pytest.mark.parametrize(("tune", "missing"), [(True, "autotune_v2"), (False, "Situ")])
def test_it_fails_without_the_plug_in(run_engine, version, tune, missing):
    if version != "0.6.3":
        pytest.skip("one build that lacks both shows it")
    done = run_engine("run_sglang", {"tune": tune}, FI_COMPAT_PLUGIN="")
    assert done.returncode != 0
    assert missing in done.stdout.splitlines()[-1]
