"""What can be known of the Triton kernels with no GPU: that they compile, and what they compute."""

import importlib
import inspect
import pkgutil
import subprocess
import sys

import pytest
import torch

from fi_compat import gpus
from tests import cases
from tests.backends.staging_cases import STAGING_CASES, staging_input
from tests.rig.matrix import ROOT

triton = pytest.importorskip("triton")
# Shared memory per thread block.
LIMITS = {89: 99 * 1024, 90: 227 * 1024, 100: 227 * 1024, 120: 99 * 1024}


def all_kernels():
    import fi_compat.backends.triton as package

    names = (f"{package.__name__}.{each.name}" for each in pkgutil.iter_modules(package.__path__))
    members = [each for name in names for each in vars(importlib.import_module(name)).values()]
    jitted = (each for each in members if isinstance(each, triton.JITFunction))
    return {each for each in jitted if "@kernel(" in inspect.getsource(each.fn)}


@pytest.mark.parametrize("architecture", LIMITS)
def test_every_kernel_compiles_and_fits(architecture, monkeypatch):
    from fi_compat.backends.triton import staging
    from tests.backends.without_gpu import compiling_for

    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named(f"sm_{architecture}"))
    layer = cases.SMALL.but(experts=8, share=(0, 1), hidden=1024, inner=256)
    with compiling_for(architecture) as compiled:
        for tokens in (1, 8, 40, 100, 1000):  # One for each row of the table of tile sizes.
            cases.run(layer.but(tokens=tokens), backend="triton", self_check=False)
        for route, case in STAGING_CASES[3::3]:
            staged = staging.stage(route, *staging_input(case, "cpu"))
            partials = [torch.zeros(staged.x.shape, dtype=torch.bfloat16)] * route.calls
            staging.combine(partials, staged, partials[0][: case.tokens])

    assert {kernel.src.fn for kernel in compiled} == all_kernels()
    assert all(kernel.asm["cubin"] for kernel in compiled)
    assert max(kernel.metadata.shared for kernel in compiled) <= LIMITS[architecture]
    if architecture == 90:
        gemms = [kernel for kernel in compiled if kernel.src.fn.__module__.endswith("grouped")]
        assert all("wgmma" in each.asm["ptx"] and "e4m3.e4m3" in each.asm["ptx"] for each in gemms)


def test_the_kernels_are_right_in_the_interpreter():
    subprocess.run([sys.executable, "-m", "tests.backends.interpreted"], cwd=ROOT, check=True)
