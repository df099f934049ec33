"""What can be known of the Hopper kernel with no GPU: when it is chosen, and how it compiles."""

import re
import sys

import pytest
import torch

import fi_compat as fc
from fi_compat import errors
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.formats import BLOCK_FP8

pytest.importorskip("triton")


def spec_of(experts=8, top_k=2, inner=1024):
    return LayerSpec(BLOCK_FP8, experts, experts, 0, 2048, inner, Routing("softmax", top_k, True))


@pytest.mark.parametrize(
    "sizes", [(128, 8, 2048, 768, 0, 0, 0), (16, 1, 5120, 2048, 1, 1, 1)], ids=str
)
def test_it_compiles_without_spills_or_warnings(sizes):
    """ptxas warns where it makes the tensor cores wait, or ignores the division of registers."""
    pytest.importorskip("cuda.bindings")
    from fi_compat.kernels.sm90 import driver, kernel

    options = [*kernel.Sizes(*sizes).options(), "--ptxas-options=-v"]
    code, log = driver.compile_file(kernel.SOURCE, options)
    assert b"hopper_experts" in code
    assert " 0 bytes spill stores" in log
    assert not re.search("warning|performance loss", log, re.IGNORECASE)


@pytest.mark.parametrize(
    ("sizes", "suits"),
    [({"experts": 1024}, True), ({"experts": 1025}, False)]
    + [({"experts": 128, "top_k": top_k}, top_k == 64) for top_k in (64, 65)],
)
def test_it_takes_a_layer_only_if_a_row_fits_beside_an_id(sizes, suits):
    from fi_compat.kernels.common import configs

    assert configs.suits_hopper_kernel(spec_of(**sizes), (9, 0)) is suits


@pytest.mark.parametrize(
    ("is_installed", "cause"),
    [(False, "NVRTC cannot be loaded"), (True, r"for CUDA 1\d, and PyTorch for CUDA 99")],
)
def test_without_the_right_nvrtc_it_warns_and_takes_the_portable_kernels(
    is_installed, cause, monkeypatch
):
    from fi_compat.backends.triton.runner import TritonRunner
    from fi_compat.kernels.common import configs

    if is_installed:
        pytest.importorskip("cuda.bindings")
    else:
        monkeypatch.setitem(sys.modules, "cuda.bindings.nvrtc", None)
    monkeypatch.setattr(torch.version, "cuda", "99.1")
    monkeypatch.setattr(errors, "_already_said", set())
    way_out = re.escape('pip install "cuda-bindings[all]==99.*"')
    with pytest.warns(fc.FiCompatWarning, match=f"slower kernels.*{cause}.*{way_out}"):
        runner = TritonRunner(spec_of(), gpus.named("h100"))
    assert not any(isinstance(step.config, configs.Hopper) for step in runner._steps)
