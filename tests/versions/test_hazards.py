"""Which builds and GPUs the planner takes to have Blackwell's hazards, and Triton's trial."""

import dataclasses

import pytest

import fi_compat as fc
from fi_compat import models, plan
from fi_compat.spec import formats, gpus
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.support import problems
from tests.support.builds import features_of
from tests.test_plan import ids

B200, QWEN3 = gpus.named("b200"), models.named("qwen3-30b-a3b")
PAIRED = formats.PER_TENSOR_FP8, formats.MXFP8, formats.NVFP4, formats.MXFP4


def is_narrowed(version, gpu, format):
    """The price of that remedy is one that the user is warned of."""
    spec = dataclasses.replace(QWEN3, format=format, static_scales=format.calibrated)
    warnings = plan.choose(features_of(version), gpu, spec).assessment.warnings
    return "narrow-tiles" in ids(map(str, warnings))


@pytest.mark.parametrize(
    ("version", "can_hang"),
    [("0.6.7", False), ("0.6.11", True), ("0.6.12", True), ("0.6.15", False)],
)
def test_tiles_are_narrowed_where_kernels_in_pairs_can_hang(version, can_hang):
    narrowed = {f for f in (*PAIRED, formats.BLOCK_FP8) if is_narrowed(version, B200, f)}
    assert narrowed == ({*PAIRED} if can_hang else set())


def test_0_6_18_has_that_hang_for_fp4_on_a_b300_alone():
    b300 = gpus.named("b300")
    assert is_narrowed("0.6.18", b300, formats.NVFP4)
    assert not is_narrowed("0.6.18", b300, formats.MXFP8)
    assert not is_narrowed("0.6.18", B200, formats.NVFP4)
    assert not is_narrowed("0.7.8", b300, formats.NVFP4)


@pytest.mark.parametrize(
    ("source", "version", "artifact", "defect", "present"),
    [
        ("0.6.15", "0.6.15rc1", "dd6d23e-721ae60", "paired-ctas-hang", True),
        ("0.6.7", "0.6.7.dev20260414", "5ee61af-2b9855b", "paired-ctas-hang", True),
        ("0.6.5", "0.6.3.dev20260218", "2a674db-3a84a12", "split-k-tactics", True),
        ("0.6.5", "0.6.4.dev20260301", "2a674db-3a84a12", "fp4-tiles-of-512", True),
        ("0.6.5", "0.6.5.dev20260304", "b3c1646-c111d7c", "fp4-tiles-of-512", False),
    ],
)
def test_the_artifact_dates_the_binaries(source, version, artifact, defect, present):
    named = f"batched_gemm-{artifact}"
    build = dataclasses.replace(features_of(source), version=version, artifact=named)
    assert DEFECTS[defect].present_in(build) is present


def test_the_probe_reads_the_artifact_s_name():
    assert features_of("0.4.1").artifact == "batched_gemm-074aec4-cc00b23"
    assert features_of("0.7.8").artifact == "batched_gemm-389ee97-4d954ad"


@pytest.mark.parametrize(
    ("version", "gpu", "is_off"),
    [("0.6.17", "sm_107", True), ("0.6.17", "b200", False), ("0.6.18", "sm_107", False)],
)
def test_dependent_launch_on_sm107(version, gpu, is_off):
    chosen = plan.choose(features_of(version), gpus.named(gpu), QWEN3)
    assert chosen.backend == "trtllm"
    assert ("pdl-on-sm107" in ids(chosen.workarounds)) == is_off


def test_triton_is_tried_for_an_architecture_that_it_may_not_know():
    pytest.importorskip("triton")
    assert gpus.with_installed_triton(gpus.named("b300")).triton
    unknown = gpus.with_installed_triton(gpus.named("sm_109"))
    build = features_of("0.7.8")
    assert plan.choose(build, unknown, QWEN3).backend == "trtllm"
    (rejection,) = plan.choose(build, unknown, QWEN3, "triton").rejected
    assert "cannot compile for sm_109" in rejection.objections[0]


@pytest.mark.parametrize(
    "hint", [{"enable_pdl": "no"}, {"tune_max_num_tokens": 0}, {"tune_max_num_tokens": 1.5}]
)
def test_a_bad_hint_is_refused(hint):
    with pytest.raises(fc.InputError, match=next(iter(hint))):
        fc.prepare(problems.experts(4, 128, 128).weights(), fc.SoftmaxRouter(2), **hint)
