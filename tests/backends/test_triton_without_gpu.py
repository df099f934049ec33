"""What can be known of the Triton kernels with no GPU: that they compile, and what they compute."""

import re
import subprocess
import sys

import pytest
import torch

from fi_compat.spec import gpus
from tests import cases
from tests.backends import repair_cases
from tests.backends.staging_cases import STAGING_CASES, staging_input
from tests.rig.matrix import ROOT

triton = pytest.importorskip("triton")
# Shared memory per thread block.
LIMITS = {89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def all_kernels():
    """By name, from the source, since an older Triton cannot import them all."""
    sources = (ROOT / "src/fi_compat/backends").rglob("*.py")
    pattern = re.compile(r"^@kernel\(.*\ndef (\w+)", re.MULTILINE)
    return {name for path in sources for name in pattern.findall(path.read_text())}


@pytest.mark.parametrize("architecture", LIMITS)
def test_every_kernel_compiles_and_fits(architecture, monkeypatch):
    from fi_compat.backends.triton import configs, dispatch
    from fi_compat.backends.trtllm import fused_staging
    from tests.backends.without_gpu import compiling_for

    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named(f"sm_{architecture}"))
    layer = cases.SMALL.but(experts=8, share=(0, 1), hidden=1024, inner=256)
    with compiling_for(architecture) as compiled:
        for tokens in (1, 8, 40, 100, 1000):  # One for each row of the table of tile sizes.
            cases.run(layer.but(tokens=tokens), backend="triton", self_check=False)
        # The largest tiles, and the matrix-vector products.
        for tokens, format, bend in ((1000, "mxfp4", cases.GPT_OSS), (1, "nvfp4", cases.RELU2)):
            case = layer.but(tokens=tokens, format=format, bend=bend)
            cases.run(case, backend="triton", self_check=False)
        specialised = architecture == 90 and configs.HAS_KNOWN_GLUON
        if specialised:
            cases.run(
                layer.but(tokens=100, format="per-channel"), backend="triton", self_check=False
            )
        for setup, case in STAGING_CASES[3::3]:
            staged = fused_staging.stage(setup, *staging_input(case, "cpu"))
            partials = [torch.zeros(staged.x.shape, dtype=torch.bfloat16)] * setup.calls
            fused_staging.combine(partials, staged, partials[0][: case.tokens])
        repair_cases.launch("shuffled blocked", "cpu")
        for setup, case in STAGING_CASES:
            if "mapped" in case.twists and setup.kind == "packed":
                fused_staging.stage(setup, *staging_input(case, "cpu"))
        spec, tensors, batch = staging_input(STAGING_CASES[0][1], "cpu")
        dispatch.route(spec, tensors, batch.logits)

    unused = set() if specialised else {"gemm"}
    assert {kernel.name for kernel in compiled} == all_kernels() - unused
    assert all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= LIMITS[architecture]
    if architecture == 90:
        gemms = [
            kernel
            for kernel in compiled
            if kernel.src.fn.__module__.endswith(("grouped", "hopper"))
        ]
        gemms = [kernel for kernel in gemms if kernel.name != "list_tiles"]
        assert all("wgmma" in each.asm["ptx"] and "e4m3.e4m3" in each.asm["ptx"] for each in gemms)


def test_the_kernels_are_right_in_the_interpreter():
    subprocess.run([sys.executable, "-m", "tests.backends.interpreted"], cwd=ROOT, check=True)
