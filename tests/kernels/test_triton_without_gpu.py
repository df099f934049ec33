"""What can be known of the Triton kernels with no GPU: that they compile, and what they compute."""

import re
import subprocess
import sys

import pytest
import torch

from fi_compat import failures
from fi_compat.fused_moe import duplicates
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.formats import BLOCK_FP8
from tests.kernels import repair_cases
from tests.kernels.staging_cases import STAGING_CASES, staging_input
from tests.rig.matrix import ROOT
from tests.support import cases, graphs, stalls

triton = pytest.importorskip("triton")
# Shared memory per thread block.
LIMITS = {89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def all_kernels():
    sources = (ROOT / "src/fi_compat/kernels").rglob("*.py")
    pattern = re.compile(r"^@kernel\(.*\ndef (\w+)", re.MULTILINE)
    return {name for path in sources for name in pattern.findall(path.read_text())}


@pytest.mark.parametrize("architecture", LIMITS)
def test_every_kernel_compiles_and_fits(architecture, monkeypatch):
    from fi_compat.backends.trtllm import triton_staging
    from fi_compat.kernels.common import configs, dispatch
    from tests.kernels.without_gpu import compiling_for

    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named(f"sm_{architecture}"))
    layer = cases.SMALL.but(experts=8, share=(0, 1), hidden=1024, inner=256)
    with compiling_for(architecture) as compiled:
        for tokens in (1, 8, 40, 100, 1000):  # One for each row of the table of tile sizes.
            cases.run(layer.but(tokens=tokens), backend="triton", self_check=False)
        # The largest tiles, and the matrix-vector products.
        for tokens, format, activation in (
            (1000, "mxfp4", cases.GPT_OSS),
            (1, "nvfp4", cases.RELU2),
        ):
            case = layer.but(tokens=tokens, format=format, activation=activation)
            cases.run(case, backend="triton", self_check=False)
        if architecture == 90:  # There the portable GEMMs only stand in.
            cases.run(layer.but(tokens=1000, inner=1024), backend="triton", self_check=False)
            monkeypatch.setattr(configs, "suits_hopper_kernel", lambda *arguments: False)
            for format in ("per-channel", "mxfp4"):
                cases.run(layer.but(tokens=1000, format=format), backend="triton", self_check=False)
        for setup, case in STAGING_CASES[::3]:
            staged = triton_staging.stage(setup, *staging_input(case, "cpu"))
            partials = [torch.zeros(staged.x.shape, dtype=torch.bfloat16)] * setup.calls
            triton_staging.combine(partials, staged, partials[0][: case.tokens])
        repair_cases.launch("shuffled blocked", "cpu")
        repair_cases.add_left_out("shuffled blocked", "cpu")
        for setup, case in STAGING_CASES:
            if "mapped" in case.twists and setup.kind == "packed":
                triton_staging.stage(setup, *staging_input(case, "cpu"))
        spec, tensors, batch = staging_input(STAGING_CASES[3][1], "cpu")
        dispatch.route(spec, tensors, batch.logits)
        duplicates.merged_quickly(torch.zeros(3, 10, dtype=torch.int32), torch.ones(3, 10))

    unused = set() if architecture == 90 else {"sort_rows"}
    assert {kernel.name for kernel in compiled} == all_kernels() - unused
    assert all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= LIMITS[architecture]
    if architecture == 90:
        gemms = [
            kernel for kernel in compiled if kernel.src.fn.__module__.endswith(".grouped_gemm")
        ]
        gemms = [kernel for kernel in gemms if kernel.name != "list_tiles"]
        assert gemms
        assert all("wgmma" in each.asm["ptx"] and "e4m3.e4m3" in each.asm["ptx"] for each in gemms)


def test_a_rehearsal_leaves_nothing_to_compile(monkeypatch):
    from fi_compat.backends import precompile
    from tests.kernels.without_gpu import compile_all, compiling_for

    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("sm_90"))
    monkeypatch.setattr(precompile, "compile_all", compile_all)
    case = cases.SMALL.but(hidden=640)  # No other test compiles for this size.
    with compiling_for(90):
        with stalls.compilations() as at_load:
            layer, _ = graphs.layer_for(case, "cpu", backend="triton", self_check=False)
        assert stalls.compiled_while_serving(layer, case, "cpu") == []
    assert 0 < len(at_load) < 20


@pytest.mark.parametrize(
    ("sizes", "most"),
    [((512, 512, 10, 2048, 256), 14), ((256, 32, 8, 7168, 2048), 8), ((8, 8, 2, 4096, 7168), 2)],
)
def test_larger_experts_are_read_again_for_fewer_tokens(sizes, most):
    from fi_compat.kernels.common import configs

    experts, local, top_k, hidden, inner = sizes
    spec = LayerSpec(BLOCK_FP8, experts, local, 0, hidden, inner, Routing("softmax", top_k, True))
    steps = configs.steps(spec, (9, 0))
    assert configs.for_tokens(steps, most).places == top_k * local // experts
    assert isinstance(configs.for_tokens(steps, most + 1), configs.Grouped)


@triton.jit
def _broken():
    triton.language.arange(0, 3)


@triton.jit
def _calls_broken():
    _broken()


def test_a_failure_to_compile_is_told_with_its_cause():
    from tests.kernels.without_gpu import with_driver_for

    with with_driver_for(90), pytest.raises(triton.CompilationError) as raised:
        _calls_broken.warmup(grid=(1,), enable_fp_fusion=True)
    assert "power of 2" not in str(raised.value)
    assert "power of 2" in failures.in_words(raised.value)


def test_the_kernels_are_right_in_the_interpreter():
    subprocess.run([sys.executable, "-m", "tests.kernels.interpreted"], cwd=ROOT, check=True)
