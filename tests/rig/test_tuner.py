"""What the plug-in adds to an older build's autotuner."""

import pytest

from fi_compat.versions.patches import autotuning
from tests.support import cases
from tests.support.flashinfer_calls import call_for


def test_a_skipped_operation_is_not_tuned(rig):
    from flashinfer.autotuner import AutoTuner

    if rig.version.startswith("0.4.1") or rig.version == "0.6.5":
        pytest.skip("FP8 calls are not tuned on this build")
    call, tactics = (
        call_for(cases.SMALL.but("bf16-logits", experts=20), rig.device),
        AutoTuner.get().profiling_cache,
    )
    before = len(tactics)
    with autotuning.tuning(skip_ops={"flashinfer::trtllm_fp8_block_scale_moe"}):
        call.through_drop_in(tune_max_num_tokens=8)
    assert len(tactics) == before
    with autotuning.tuning(skip_ops={"another operation"}):
        call.through_drop_in(tune_max_num_tokens=8)
    assert len(tactics) > before
    AutoTuner.get().clear_cache()
