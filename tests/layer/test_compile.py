"""torch.compile and torch.export, for the drop-in and for layers that travel between processes."""

import copy
import subprocess
import sys

import pytest
import torch

import fi_compat as fc
from fi_compat import fused_moe
from fi_compat.spec import gpus
from tests.fused_moe.engine_calls import ENGINE_CALLS, FP4_CALLS, check_engine_call
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
WEIGHTS = problems.experts(8, 128, 128).weights()
X = problems.activations(5, 128)
LOGITS = problems.logits_for(cases.SMALL.rule, 5, 8, None, "cpu")


@pytest.mark.parametrize("name", ENGINE_CALLS | FP4_CALLS)
def test_an_engine_s_call_compiles_whole(name):
    check_engine_call(name, "cpu", lambda call: call.compiled(), on_reference=True)


@pytest.mark.parametrize("format", ["block", "per-channel"])
def test_one_compilation_of_a_positional_call_serves_every_token_count(format):
    torch._dynamo.reset()
    tail = (1,) if format != "block" else (8, 1)

    def layer(function, stable):
        return function(*stable, *tail) * 2

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 3, 40):
        call = call_for(cases.SMALL.but(format=format, tokens=tokens))
        with torch.compiler.set_stance("default" if tokens == 7 else "fail_on_recompile"):
            got = compiled(getattr(fused_moe, call.name), call.stable)
        assert_right(got, call.expected * 2)


@pytest.mark.parametrize(
    ("format", "scale", "as_module"),
    [
        ("block", torch.rand(2, 9, 1), False),
        ("block", torch.rand(2, 9, 1), True),
        ("mxfp8", torch.full((2, 9, 4), 126, dtype=torch.uint8), True),
        ("per-channel", torch.rand(2, 9, 1), False),
    ],
)
def test_one_compilation_serves_fp8_input_of_every_length(format, scale, as_module):
    torch._dynamo.reset()
    given = problems.experts(8, 128, 128, format).weights(), fc.SoftmaxRouter(2)
    layer = fc.Experts(*given) if as_module else fc.prepare(*given)

    def run(layer, x, **keywords):
        return layer(x, **keywords) if as_module else fc.fp8_moe(x, layer, **keywords)

    def arguments(tokens):
        random = problems.generator(tokens)
        return {
            "x": torch.randn(2, tokens, 128, generator=random).to(torch.float8_e4m3fn),
            "x_scale": scale[:, :tokens].clone(),
            "router_logits": torch.randn(2, tokens, 8, generator=random),
            "out": torch.zeros(2, tokens, 256, dtype=torch.bfloat16)[..., ::2],
        }

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="eager")
    for tokens in (5, 9):
        with torch.compiler.set_stance("default" if tokens == 5 else "fail_on_recompile"):
            got = compiled(layer, **arguments(tokens))
        assert got.any()
        assert torch.equal(got, run(layer, **arguments(tokens)))


class Model(torch.nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run

    def forward(self, x, logits):
        return self.run(x, logits)


def test_what_was_saved_runs_in_another_process(tmp_path):
    layer, call = fc.prepare(WEIGHTS, fc.SoftmaxRouter(4)), call_for(cases.SMALL)
    other = fc.prepare(WEIGHTS, fc.SoftmaxRouter(3))
    given = call.arguments["hidden_states"], call.arguments["routing_logits"]
    programs = {
        "layer": (lambda x, logits: fc.fp8_moe(x, other, router_logits=logits), (X, LOGITS)),
        "drop-in": (lambda x, y: call.through_drop_in(hidden_states=x, routing_logits=y), given),
    }
    for name, (run, inputs) in programs.items():
        torch.export.save(torch.export.export(Model(run), inputs), tmp_path / f"{name}.pt2")
    expected = fc.fp8_moe(X, layer, router_logits=LOGITS), *(r(*i) for r, i in programs.values())
    torch.save((layer, WEIGHTS, X, LOGITS, given, expected), tmp_path / "all.pt")
    script = """
import pytest, torch, fi_compat as fc, fi_compat.fused_moe
layer, weights, x, logits, given, expected = torch.load("all.pt", weights_only=False)
run = lambda: fc.fp8_moe(x, layer, router_logits=logits)
assert torch.equal(torch.compile(run, fullgraph=True, backend="aot_eager")(), expected[0])

program = torch.export.load("layer.pt2").module()
with pytest.raises(fc.UnsupportedError, match="Call fi_compat.prepare on the same weights"):
    program(x, logits)
fc.prepare(weights, fc.SoftmaxRouter(3))
assert torch.equal(program(x, logits), expected[1])
assert torch.equal(torch.export.load("drop-in.pt2").module()(*given), expected[2])
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_copy_of_a_layer_gives_the_same_bits():
    layer = fc.prepare(WEIGHTS, fc.SoftmaxRouter(4))
    first, second = (
        fc.fp8_moe(X, each, router_logits=LOGITS) for each in (layer, copy.deepcopy(layer))
    )
    assert torch.equal(first, second)


def test_a_layer_whose_plan_does_not_hold_here_is_refused_on_arrival(monkeypatch, tmp_path):
    pytest.importorskip("triton")
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(gpus, "of_device", lambda device: gpus.named("h100"))
        torch.save(fc.prepare(WEIGHTS, fc.SoftmaxRouter(4), self_check=False), tmp_path / "layer")
    with pytest.raises(fc.UnsupportedError, match=r"prepared for the triton backend.*prepare here"):
        torch.load(tmp_path / "layer", weights_only=False)
