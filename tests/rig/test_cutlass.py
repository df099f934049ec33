"""`cutlass_fused_moe` on a real build: the calls that go on to FlashInfer, and `rebind()`."""

import inspect
import os

import pytest
import torch

import fi_compat as fc
from fi_compat import fused_moe
from fi_compat.fused_moe import cache
from fi_compat.fused_moe.positional import Reader
from fi_compat.versions import NEWEST, library
from fi_compat.versions.cutlass.call import FUNCTION
from tests.rig import cutlass_seams
from tests.rig.known_gaps import is_among
from tests.rig.native import build_cutlass
from tests.rig.test_rebind import theirs  # noqa: F401
from tests.support import cutlass_calls, oracle

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")


@pytest.fixture(autouse=True)
def native(rig, monkeypatch):
    """On Hopper every call is kept from our kernels. On a CPU, a stand-in without Triton is."""
    monkeypatch.setattr(cache, "by_address", {})
    monkeypatch.setattr(os, "environ", dict(os.environ))
    if rig.level == "cutlass":
        os.environ["FI_COMPAT_BACKEND"] = "trtllm"
        return None
    if rig.level != "python":
        pytest.skip("the python and cutlass levels show it")
    return cutlass_seams.install_model(rig.version, cutlass_seams.H100, monkeypatch.setattr)


@pytest.fixture
def call_for(rig):
    def call_for(format="block", tokens=7, **options):
        if rig.level == "cutlass" and format not in build_cutlass.formats(rig.version):
            pytest.skip("that format is not built")
        return cutlass_calls.call_for(format, tokens, rig.device, **options)

    return call_for


@pytest.fixture
def received(native):
    if native is None:
        pytest.skip("only the model says what it received")
    return native.received


def test_the_signature_is_the_newest_release_s_and_this_build_s_order_is_known(rig):
    ours, own = map(inspect.signature, (fused_moe.cutlass_fused_moe, library.function(FUNCTION)))
    order = tuple(p.name for p in own.parameters.values() if p.kind != p.KEYWORD_ONLY)
    assert order in [
        each[: len(order)] for each in Reader(fused_moe.cutlass_fused_moe).orders.values()
    ]
    if rig.version == str(NEWEST):
        first, second = (
            [
                (p.name, p.kind, p.name == "nvfp4_4over6" or p.default)
                for p in each.parameters.values()
            ]
            for each in (ours, own)
        )
        assert first == second


@pytest.mark.parametrize("format", ["block", "per-tensor", "bf16"])
def test_the_newest_keywords_on_any_build(rig, call_for, format):
    call = call_for(format, ep=(2, 1), top_k=10)
    workspace = torch.empty(2**26, dtype=torch.uint8, device=rig.device)
    output = torch.empty((7, 256), dtype=torch.bfloat16, device=rig.device)
    options = {"activation_type": 3, "use_fused_finalize": False, "swizzled_input_sf": False}
    options |= {"workspace_buffer": workspace, "nvfp4_4over6": None, "output": output}
    result = fused_moe.cutlass_fused_moe(**call.arguments, **options)
    assert result[0] is output
    assert [each.shape for each in result[1:]] == [(1,), (8, 7), (8,)]
    oracle.assert_right(output, call.expected())
    assert not cache.executors_of(call.arguments["fc1_expert_weights"])


@pytest.mark.parametrize(
    ("activation", "builds"),
    [
        (oracle.Activation(alpha=1.7, beta=1.0, limit=1.5, biased=True), ">=0.4.1"),
        (oracle.Activation("ReLU2"), ">=0.5.0"),
        (oracle.Activation("GeGLU"), ">=0.5.0"),
        (oracle.Activation("SwiGLUStep", limit=1.0), ">=0.6.13"),
    ],
    ids=str,
)
def test_an_activation_runs_or_is_refused(rig, call_for, activation, builds):
    call = call_for("per-tensor", activation=activation)
    if is_among(rig.version, builds):
        call.check()
    else:
        with pytest.raises(fc.UnsupportedError, match=r"has no .*(Relu2|Geglu|SwigluStep)"):
            call.through()


def test_an_argument_that_the_build_lacks_is_refused_with_the_release_that_has_it(rig, call_for):
    if is_among(rig.version, ">=0.7.0"):
        pytest.skip("this build has it")
    with pytest.raises(fc.UnsupportedError, match=r"has no situ_beta=.* 0\.7\.0 is the first"):
        call_for().through(situ_beta=torch.ones(8, device=rig.device))


def test_untidy_tensors_reach_flashinfer_tidy_and_stay_as_they_were(call_for):
    call = call_for(top_k=10, ep=(2, 1))
    x, ids, weights = [*call.arguments.values()][:3]
    ids = ids.long()
    ids[::2, 1], ids[1, 0] = ids[::2, 0], 2**32 + 9
    changes = {
        "input": x.T.contiguous().T,
        "token_selected_experts": ids,
        "token_final_scales": weights.bfloat16().T.contiguous().T,
        "quant_scales": [each.mT.contiguous().mT for each in call.arguments["quant_scales"]],
        "output": torch.empty_like(x.T, memory_format=torch.contiguous_format).T,
    }
    before = ids.clone()
    call.check(**changes)
    assert torch.equal(ids, before)


def test_the_remedies_that_a_build_gets(rig, call_for, received, monkeypatch):
    os.environ["TRTLLM_DG_NVCC_COMPILER"] = "sh"  # Any program that is there.
    call = call_for(ep=(4, 3))
    call.arguments["token_selected_experts"][:] = torch.tensor([0, 1, 1, 2])
    call.arguments["quant_scales"][0][0] = 1e-22
    call.check()
    call_for("per-tensor").check(enable_pdl=True)
    block, per_tensor = received
    ids = block["token_selected_experts"]
    assert ids[0].tolist() == [0, 1, -1, 2]
    is_old = is_among(rig.version, "<=0.7.4")
    assert (ids.max() >= 24, block["quant_scales"][0].min() > 1e-11) == (is_old, is_old)
    assert per_tensor["enable_pdl"] == is_among(rig.version, ">=0.6.8")
    folder = os.environ.get("TRTLLM_DG_CACHE_DIR", "")
    assert folder.endswith("rank-0-3") == is_among(rig.version, ">=0.5.0")


def test_an_empty_batch_is_not_passed_on(call_for, received):
    assert call_for(tokens=0).through().shape == (0, 256)
    assert not received


def test_repeatable_sums_are_asked_for_or_warned_of(rig, call_for, received, recwarn):
    torch.use_deterministic_algorithms(True)
    try:
        call_for("per-tensor").check()
    finally:
        torch.use_deterministic_algorithms(False)
    is_warned = any("Repeatable sums" in str(each.message) for each in recwarn)
    has_it = is_among(rig.version, ">=0.6.15")
    assert (received[0].get("use_fused_finalize") is False, is_warned) == (has_it, not has_it)


@pytest.mark.parametrize("is_folded", [False, True])
def test_mxfp4_is_passed_on_only_where_it_would_be_right(rig, call_for, received, is_folded):
    shape = (8, 4, 2, 16, 4) if is_folded else (8, 2, 256)
    changes = cutlass_calls.mxfp4_arguments([torch.zeros(shape, dtype=torch.int32)] * 2)
    call = call_for("bf16")
    if is_among(rig.version, ">=0.6.10,<0.6.16") or is_among(rig.version, ">=0.6.16.post3,<0.6.18"):
        with pytest.raises(fc.UnsupportedError, match=r"cutlass-descriptor-race.*0\.6\.18"):
            call.through(**changes)
    elif is_folded != is_among(rig.version, ">=0.6.16"):
        with pytest.raises(fc.InputError, match="how another release"):
            call.through(**changes)
    else:
        call.through(**changes)
        assert len(received) == 1


def test_residual_scales_are_passed_on_as_this_build_reads_them(rig, call_for, received):
    """Three tokens make twelve routed rows, for eight experts."""
    if "use_wfp4afp8_humming" not in inspect.signature(library.function(FUNCTION)).parameters:
        pytest.skip("this build has no such path")
    residuals = 12 if is_among(rig.version, "<0.6.18") else 8
    call_for("bf16", tokens=3).through(**cutlass_calls.humming_arguments(residuals))
    assert len(received) == 1


def test_rebound_it_takes_the_build_s_own_positions_and_numbers(rig, call_for, theirs):  # noqa: F811
    signature = inspect.signature(theirs.cutlass_fused_moe)
    has_activations = "activation_type" in signature.parameters
    call = call_for(activation=oracle.Activation("ReLU2" if has_activations else "SwiGLU"))
    fc.rebind()
    assert inspect.signature(theirs.cutlass_fused_moe) == signature
    bound = signature.bind(
        **call.arguments | {"activation_type": 6} if has_activations else call.arguments
    )
    bound.apply_defaults()
    oracle.assert_right(theirs.cutlass_fused_moe(*bound.args)[0], call.expected())
    oracle.assert_right(fused_moe.cutlass_fused_moe(*bound.args)[0], call.expected())
    call.check(theirs.cutlass_fused_moe, use_fused_finalize=True)
    assert len(cache.by_address) == 1


def test_an_argument_of_a_future_release_is_passed_on(call_for, theirs):  # noqa: F811
    real, seen = theirs.cutlass_fused_moe, []

    def newer(*args, novelty=0, **kwargs):
        seen.append(novelty)
        return real(*args, **kwargs)

    signature = inspect.signature(real)
    added = inspect.Parameter("novelty", inspect.Parameter.KEYWORD_ONLY, default=0)
    newer.__signature__ = signature.replace(parameters=[*signature.parameters.values(), added])
    theirs.cutlass_fused_moe = theirs.core.cutlass_fused_moe = newer
    fc.rebind()
    call_for().check(theirs.cutlass_fused_moe, novelty=5)
    assert seen == [5]


@pytest.mark.parametrize("format", ["block", "per-tensor"])
def test_a_passed_on_call_is_replayed_in_a_graph(rig, call_for, format):
    if rig.level != "cutlass":
        pytest.skip("needs a GPU")
    call = call_for(format, top_k=10, ep=(2, 1))
    call.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = call.through()
    ids = call.arguments["token_selected_experts"]
    ids[:, 1] = ids[:, 0]
    graph.replay()
    oracle.assert_right(output, call.expected())
