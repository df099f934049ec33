"""A format or an activation that is declared, and that no code computes, is refused."""

import dataclasses
import subprocess
import sys

import pytest
import torch

import fi_compat as fc
from fi_compat.backends.registry import BACKENDS
from fi_compat.numerics import codecs
from fi_compat.spec import formats, gpus
from tests.rig.matrix import ROOT
from tests.support import problems

# Backends make their lists on import, so the newcomers are declared in a process of its own.
_PLAN_WITH_NEWCOMERS = """
import dataclasses
from fi_compat.spec import LayerSpec, Routing, activations, formats, gpus

Tanh = type("Tanh", (activations.Activation,), {})
INT4 = dataclasses.replace(formats.MXFP4, name="int4", title="INT4", element="int4")
activations.ACTIVATIONS += (Tanh,)
formats.FORMATS += (INT4,)

import sys
assert "fi_compat.backends.registry" not in sys.modules
from fi_compat import features, plan

known = LayerSpec(formats.MXFP4, 8, 8, 0, 512, 512, Routing("softmax", 2))
for change, lack in (({"format": INT4}, "INT4 kernel"), ({"activation": Tanh}, "Tanh activation")):
    for backend in plan.BACKENDS:
        spec = dataclasses.replace(known, **change)
        choice = plan.choose(features.probe(), gpus.named("b200"), spec, backend)
        assert choice.backend is None, (backend, lack)
        assert all(f"has no {lack}" in each.objections[0] for each in choice.rejected), choice
"""


def test_no_backend_takes_what_is_only_declared():
    subprocess.run([sys.executable, "-c", _PLAN_WITH_NEWCOMERS], cwd=ROOT, check=True)


@pytest.mark.parametrize("like", formats.FORMATS, ids=repr)
def test_no_codec_takes_int4_for_the_format_that_it_resembles(like):
    int4, matrix = dataclasses.replace(like, element="int4"), torch.ones(128, 128)
    values, scales = codecs.quantize(like, like.weight_scale, matrix)
    for call in (
        lambda: codecs.value_type(int4),
        lambda: codecs.quantize(int4, like.weight_scale, matrix),
        lambda: codecs.dequantize(int4, values, scales),
        lambda: codecs.dequantize(int4, values, None),
        lambda: codecs.rounded(int4, matrix, 1.0),
    ):
        with pytest.raises(fc.UnsupportedError, match="No codec has int4 values"):
            call()


def test_the_device_code_does_not_compile_for_an_activation_that_it_lacks(monkeypatch):
    triton = pytest.importorskip("triton")
    from tests.kernels.without_gpu import compiling_for

    tanh = type("Tanh", (fc.GeGLU,), {})
    monkeypatch.setattr(BACKENDS["triton"], "activations", (tanh,))
    monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("sm_89"))
    weights = dataclasses.replace(problems.experts(4, 128, 128).weights(), activation=tanh())
    with compiling_for(89):
        layer = fc.prepare(weights, fc.SoftmaxRouter(2), "triton", self_check=False)
        with pytest.raises(triton.CompilationError) as caught:
            fc.fp8_moe(problems.activations(1, 128), layer, router_logits=torch.zeros(1, 4))
    assert "this activation has no device code" in str(caught.value.__cause__)
