"""What can be known of the Hopper kernel with no GPU: when it is chosen, and how it compiles."""

import dataclasses
import re
import sys

import pytest
import torch

import fi_compat as fc
from fi_compat import errors
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.activations import Activation, GeGLU, ReLU2, SwiGLUStep
from fi_compat.spec.formats import BLOCK_FP8, MXFP4, MXFP8, NVFP4, PER_CHANNEL_FP8, PER_TENSOR_FP8
from fi_compat.spec.layouts import Layout
from fi_compat.tensors.scale_factors import Terms

pytest.importorskip("triton")


def spec_of(experts=8, top_k=2, inner=1024):
    return LayerSpec(BLOCK_FP8, experts, experts, 0, 2048, inner, Routing("softmax", top_k, True))


@pytest.mark.parametrize(
    ("spec", "changes", "tokens"),
    [
        (spec_of(128, 8, 768), {}, 100),
        (spec_of(16, 1, 2048), {"layout": Layout(up_first=True), "activation": SwiGLUStep}, 8192),
        (spec_of(128, 6, 1856), {"format": PER_TENSOR_FP8, "activation": ReLU2}, 100),
        (spec_of(128, 8, 704), {"format": PER_CHANNEL_FP8, "activation": GeGLU}, 100),
        (spec_of(128, 4, 2880), {"format": MXFP4, "hidden": 2880}, 8192),
        (spec_of(256, 8, 384), {"format": NVFP4}, 100),
    ],
    ids=["block", "sorted", "per-tensor", "per-channel", "mxfp4", "nvfp4"],
)
def test_it_compiles_without_spills_or_warnings(spec, changes, tokens):
    """ptxas warns where it makes the tensor cores wait, or ignores the division of registers."""
    pytest.importorskip("cuda.bindings")
    from fi_compat.kernels.common import configs
    from fi_compat.kernels.sm90 import driver, kernel
    from tests.kernels import machine_code

    spec = dataclasses.replace(spec, **changes)
    config = configs.for_tokens(configs.steps(spec, (9, 0), hopper=True), tokens)
    terms = Terms(*[torch.ones(1)] * 6) if changes else Terms()
    options = [*kernel.Variant.of(spec, config, terms, True).options(), "--ptxas-options=-v"]
    code, log = driver.compile_file(kernel.SOURCE, options)
    assert b"hopper_experts" in code
    assert " 0 bytes spill stores" in log
    assert not re.search("warning|performance loss", log, re.IGNORECASE)
    listing = machine_code.instructions(code)
    assert any("MMA" in name for name, _ in listing)
    assert list(machine_code.early_writes(listing)) == []


def test_a_write_to_weights_in_use_is_found():
    from tests.kernels import machine_code

    product = "HGMMA.64x16x16", ["R24", "R8", "gdesc[UR8]", "R24", "gsb0"]
    write = "IADD3", ["R11", "R2", "R3"]
    for pending, found in (("0x1", ["IADD3 R11, R2, R3"]), ("0x0", [])):
        wait = "WARPGROUP.DEPBAR.LE", ["gsb0", pending]
        assert list(machine_code.early_writes([product, wait, write])) == found


@pytest.mark.parametrize(
    ("sizes", "suits"),
    [({"experts": 1024}, True), ({"experts": 1025}, False)]
    + [({"experts": 128, "top_k": top_k}, top_k == 64) for top_k in (64, 65)],
)
def test_it_takes_a_layer_only_if_a_row_fits_beside_an_id(sizes, suits):
    from fi_compat.kernels.common import configs

    assert configs.suits_hopper_kernel(spec_of(**sizes), (9, 0)) is suits


@pytest.mark.parametrize(
    "changes",
    [
        {"activation": type("Newer", (Activation,), {})},
        {"terms": frozenset({"limit", "newer"})},
        {"format": MXFP8},
        {"format": NVFP4, "intermediate": 464},
        {"layout": Layout(interleaved=True)},
    ],
    ids=["activation", "term", "format", "rows of no whole 16 bytes", "layout"],
)
def test_what_it_lacks_goes_to_the_portable_kernels(changes):
    from fi_compat.kernels.common import configs

    assert configs.suits_hopper_kernel(spec_of(), (9, 0))
    assert not configs.suits_hopper_kernel(dataclasses.replace(spec_of(), **changes), (9, 0))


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
