"""Each way of calling FlashInfer under CUDA graphs, torch.compile and threads, and its cost."""

import pytest
import torch

import fi_compat as fc
from tests.rig.direct import call_directly
from tests.rig.known_gaps import is_among
from tests.rig.matrix import PINS
from tests.support import cases, graphs, problems, stalls
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
WAYS = [
    cases.QWEN3,
    cases.QWEN3.but("bf16-logits"),  # Up to 0.6.7, only these reach FlashInfer's routing.
    cases.CODER,
    cases.NEXT,
    cases.NEXT.but("pre-routed"),
    cases.DEEPSEEK,
    cases.LITE,
    cases.LLAMA4,
]


@pytest.fixture
def gpu_rig(rig):
    if rig.level != "hopper":
        pytest.skip("needs a GPU")
    return rig


@pytest.mark.parametrize("case", WAYS, ids=str)
def test_replay_with_changed_inputs(gpu_rig, case):
    graphs.check_replay(case, backend="trtllm")


def test_a_drop_in_call_first_seen_during_capture(gpu_rig, monkeypatch):
    call_for(cases.DEEPSEEK, "cuda").through_drop_in()
    monkeypatch.delenv("FI_COMPAT_SELF_CHECK")
    call, graph = call_for(cases.DEEPSEEK, "cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = call.through_drop_in()
    assert_right(call.through_drop_in(), call.expected)
    graph.replay()
    assert_right(out, call.expected)


@pytest.mark.parametrize("case", [cases.CODER, WAYS[1]], ids=lambda case: case.name)
def test_one_compilation(gpu_rig, case):
    graphs.check_one_compilation(case, "cuda", "aot_eager", backend="trtllm")


@pytest.mark.parametrize("case", [cases.CODER, WAYS[1]], ids=lambda case: case.name)
def test_threads_and_streams(gpu_rig, case):
    graphs.check_threads_and_streams(case, backend="trtllm")


def _ours(names):
    return [name for name in names if not any(word in name for word in ("moe::", "gemm_kernel"))]


# Between these lengths, a per-tensor batch may be copied.
@pytest.mark.parametrize("case", [each.but(tokens=n) for each in WAYS for n in (1, 600)], ids=str)
def test_one_launch_before_flashinfer_and_one_after_at_most(gpu_rig, case):
    layer, batch = graphs.layer_for(case, "cuda", backend="trtllm")
    inputs, _ = batch(case.tokens, 0)
    ours = _ours(graphs.launches(lambda: fc.fp8_moe(layer=layer, **inputs)))
    is_routed_here = case.experts == 512 and "pre-routed" not in case.twists
    if is_routed_here and is_among(gpu_rig.version, ">=0.5,<0.6.3"):
        # That launch takes the place of a second call.
        assert ours.pop() == "complete_rows"
    assert ours in (["stage_rows"], ["stage_rows", "combine_rows"])


def test_no_extra_launch_where_nothing_needs_mending(gpu_rig):
    if fc.probe().markers["zero-block-nan"]:
        pytest.skip("this build needs a launch to clear zero tokens")
    call = call_for(cases.QWEN3.but("bf16-logits"), "cuda")
    layer, given = fc.prepare(call.stored.weights(), fc.SoftmaxRouter(8)), call.arguments
    inputs = {"x_scale": given["hidden_states_scale"].T, "router_logits": given["routing_logits"]}
    alone = graphs.launches(lambda: call_directly(call, gpu_rig.version))
    assert alone
    assert graphs.launches(call.through_drop_in) == alone
    assert graphs.launches(lambda: fc.fp8_moe(given["hidden_states"], layer, **inputs)) == alone


@pytest.mark.usefixtures("compiling_ahead")
@pytest.mark.parametrize(
    "case", [cases.QWEN3, cases.NEXT, cases.DEEPSEEK], ids=lambda case: case.name
)
def test_nothing_is_compiled_after_prepare(gpu_rig, case):
    case = case.but(hidden=640)  # No other test has compiled for this size.
    with stalls.compilations() as at_load:
        layer, _ = graphs.layer_for(case, "cuda", backend="trtllm")
    assert at_load
    assert stalls.compiled_while_serving(layer, case, "cuda") == []


@pytest.mark.parametrize("format", ["block", "static", "per-channel", "mxfp8", "nvfp4", "mxfp4"])
@pytest.mark.parametrize("case", [cases.SMALL, cases.LLAMA4], ids=lambda case: case.name)
def test_a_rehearsal_asks_only_for_launches_that_exist(sampled_rig, case, format, monkeypatch):
    """If it raised, the layer would lose FlashInfer. Here nothing is compiled."""
    pytest.importorskip("triton")
    from fi_compat.backends import precompile
    from fi_compat.kernels.common import availability, language

    if not PINS[sampled_rig.version].has(format):
        pytest.skip("this build has no kernel for it")
    monkeypatch.setattr(availability, "launches_on", lambda device: True)
    monkeypatch.setattr(precompile, "compile_all", precompile.rehearse)
    weights = problems.experts(16, 512, 128, format, sampled_rig.device).weights()
    with language.rehearsing() as launches:
        fc.prepare(weights, problems.router_for(case.rule, None), "trtllm")
    assert "stage_rows" in {each.function.__name__ for each in launches}
