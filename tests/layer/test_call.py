"""prepare and fp8_moe, on the reference backend."""

import gc
import re
import subprocess
import sys
import weakref

import pytest
import torch

import fi_compat as fc
from fi_compat import features
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.trtllm.support import TrtllmBackend
from fi_compat.spec import gpus
from tests.scripts import narrow
from tests.support import cases, graphs, oracle, problems
from tests.support.builds import features_of

STORED = problems.experts(8, 256, 128)
X, LOGITS = problems.activations(4, 256), torch.zeros(4, 8)
IDS, WEIGHTS = torch.zeros(4, 2, dtype=torch.int32), torch.ones(4, 2)
FP8_X = X.to(oracle.FP8)


@pytest.fixture
def layer():
    return fc.prepare(STORED.weights(), fc.SoftmaxRouter(2))


@pytest.mark.parametrize("case", [each for each in cases.CASES if each.tokens < 300], ids=str)
def test_case(case):
    layer, got, expected = cases.run(case)
    assert layer.plan.backend == "reference"
    # Nothing is quantised here, so only the output's own rounding is left.
    assert max(oracle.relative_errors(got, expected)) < 0.005


@pytest.mark.parametrize("format", cases.ROW_SCALED_FORMATS)
def test_row_scaled_formats(format):
    for case in cases.row_scaled_cases(format, every=False):
        assert max(oracle.relative_errors(*cases.run(case)[1:])) < 0.005, case


def test_random_case(seed):
    case = cases.random_case(seed, 40, formats=("block", "per-tensor", "per-channel"))
    assert max(oracle.relative_errors(*cases.run(case)[1:])) < 0.005


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.float()}, "x has dtype torch.float32; expected torch.bfloat16"),
        ({"x": X[:, :128]}, "x has shape [4, 128]; expected [..., 256]"),
        ({"x": X.to("meta")}, "x is on the meta device, without values"),
        ({"x": X.tolist()}, "x must be a torch.Tensor, not list"),
        ({"x": FP8_X}, "expected x_scale too"),
        ({"x_scale": torch.ones(4, 2)}, "x_scale is given, but x is torch.bfloat16"),
        ({"x": FP8_X, "x_scale": torch.ones(2, 4)}, "x_scale has shape [2, 4]; expected [4, 2]"),
        ({"router_logits": LOGITS[:, :7]}, "router_logits has shape [4, 7]; expected [4, 8]"),
        ({"router_logits": LOGITS.long()}, "router_logits has dtype torch.int64"),
        ({"router_logits": None}, "Got no routing"),
        ({"topk_ids": IDS, "topk_weights": WEIGHTS}, "expected only one kind"),
        ({"router_logits": None, "topk_ids": IDS}, "Got only topk_ids"),
        ({"router_logits": None, "topk_ids": WEIGHTS, "topk_weights": IDS}, "topk_ids has dtype"),
        (
            {"router_logits": None, "topk_ids": IDS[:, :1], "topk_weights": WEIGHTS},
            "a weight for each of topk_ids",
        ),
        ({"out": X[:3]}, "out has shape [3, 256]; expected [4, 256]"),
        ({"out": X.half()}, "out has dtype torch.float16; expected torch.bfloat16"),
        ({"layer": "layer"}, "layer is a str"),
    ],
)
def test_a_bad_call_is_explained_and_writes_nothing(layer, changes, message):
    out = torch.zeros_like(X)
    with pytest.raises(fc.FiCompatError, match=re.escape(message)) as caught:
        fc.fp8_moe(**{"x": X, "layer": layer, "router_logits": LOGITS, "out": out} | changes)
    assert isinstance(caught.value, ValueError)
    assert not out.any()


@pytest.mark.parametrize(
    ("router", "options", "message"),
    [
        (fc.SoftmaxRouter(9), {}, "top_k is 9; expected at most the 8 experts"),
        (fc.SigmoidRouter(2, torch.zeros(7)), {}, "bias has shape [7]; expected [8]"),
        (fc.SigmoidRouter(2, torch.full((8,), torch.nan)), {}, "bias holds NaN"),
        (fc.SigmoidRouter(2, n_group=3), {}, "n_group is 3; expected a divisor"),
        (fc.SigmoidRouter(3, n_group=4), {}, "keeps only 2 experts"),
        ("softmax", {}, "router must be a fi_compat.Router"),
        (fc.SoftmaxRouter(2), {"backend": "tritn"}, "Did you mean 'triton'?"),
        (fc.SoftmaxRouter(2), {"routing": "outside"}, "Unknown routing 'outside'"),
        (fc.SoftmaxRouter(2), {"backend": "trtllm"}, "this is a CPU"),
        (fc.SoftmaxRouter(2), {"routing": "native"}, "only trtllm has a routing of its own"),
    ],
)
def test_a_bad_layer_is_refused_at_prepare(router, options, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        fc.prepare(STORED.weights(), router, **options)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -1e-3])
def test_impossible_scales_are_refused(value):
    stored = STORED.changed(lambda *tensors: tensors[3][5, 1].fill_(value))
    with pytest.raises(fc.FiCompatError, match=re.escape("down_scale[5, 1, 0] is")):
        fc.prepare(stored.weights(), fc.SoftmaxRouter(2))


def test_a_subclass_s_own_selection_is_used():
    class Reversed(fc.SoftmaxRouter):
        def select_experts(self, logits):
            return super().select_experts(-logits)

    logits = torch.randn(4, 8, generator=problems.generator(0))
    ours, plain = (fc.prepare(STORED.weights(), kind(2)) for kind in (Reversed, fc.SoftmaxRouter))
    assert torch.equal(
        fc.fp8_moe(X, ours, router_logits=logits), fc.fp8_moe(X, plain, router_logits=-logits)
    )


def test_a_router_that_swaps_its_results_is_told():
    class Swapped(fc.Router):
        def select_experts(self, logits):
            return IDS, WEIGHTS

    with pytest.raises(fc.FiCompatError, match="topk_ids from select_experts"):
        fc.fp8_moe(X, fc.prepare(STORED.weights(), Swapped(2)), router_logits=LOGITS)


def test_one_token_gradients_autocast_and_writing_over_x(layer):
    expected = fc.fp8_moe(X, layer, router_logits=LOGITS)
    torch.testing.assert_close(fc.fp8_moe(X[0], layer, router_logits=LOGITS[0]), expected[0])
    with torch.autocast("cpu"):
        tracked = fc.fp8_moe(X.clone().requires_grad_(), layer, router_logits=LOGITS)
    assert torch.equal(tracked, expected)
    assert not tracked.requires_grad
    x = X.clone()
    assert torch.equal(fc.fp8_moe(x, layer, router_logits=LOGITS, out=x), expected)


@pytest.mark.parametrize("case", [cases.SMALL, cases.SMALL.but("pre-routed")], ids=str)
def test_one_compilation_serves_every_token_count_and_layer(case):
    graphs.check_one_compilation(case, "cpu", "aot_eager")


@pytest.fixture
def pretend(monkeypatch):
    """Plan as on a B200. The runners are never called, so they need not be real."""

    def install(build):
        monkeypatch.setattr(gpus, "of_device", lambda device: gpus.named("b200"))
        monkeypatch.setattr(features, "probe", lambda: build)
        monkeypatch.setattr(TrtllmBackend, "runner", lambda *args: ReferenceRunner(None))
        monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "0")

    return install


def test_passing_over_flashinfer_on_blackwell_warns_once(pretend):
    pytest.importorskip("triton")
    pretend(fc.Features("missing"))
    with pytest.warns(fc.FiCompatWarning, match="(?s)Using triton.*not installed") as caught:
        layers = [fc.prepare(STORED.weights(), fc.SoftmaxRouter(2)) for _ in range(3)]
    assert (len(caught), layers[0].plan.backend) == (1, "triton")


@pytest.mark.filterwarnings("error")
def test_a_defect_that_is_remedied_is_in_the_plan_and_gives_no_warning(pretend):
    pretend(features_of("0.6.12"))
    plan = fc.prepare(STORED.weights(), fc.SoftmaxRouter(2)).plan
    assert any(each.startswith("route-map-overread") for each in plan.workarounds)


@pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
def test_repacking_leaves_the_caller_s_tensors_alone_and_lets_go_of_them(pretend):
    pretend(features_of("0.4.1"))
    tensors = STORED.changed(lambda gate_up, *rest: gate_up.view(torch.uint8)[3].zero_()).tensors
    before = [tensor.clone() for tensor in tensors]
    layer = fc.prepare(fc.BlockFp8Weights(*tensors), fc.SoftmaxRouter(2))
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(tensors, before, strict=True))
    gate_up = weakref.ref(tensors[0].untyped_storage())
    del tensors
    gc.collect()
    assert (gate_up(), layer.plan.backend) == (None, "trtllm")


def test_importing_starts_nothing():
    script = (
        "import sys, fi_compat\n"
        "assert 'torch' not in sys.modules\n"
        "from fi_compat import *\n"
        "import fi_compat.fused_moe, torch\n"
        "assert 'flashinfer' not in sys.modules and not torch.cuda.is_initialized()"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_row_bound_holds_as_documented_for_narrow_layers(device):
    assert narrow.row_errors(128, device).max() <= 0.15
    rows = narrow.row_errors(16, device)
    assert 0 < (rows > 0.15).float().mean() < 0.01
    assert rows.max() < 0.5
    assert rows.square().mean().sqrt() <= 0.08
