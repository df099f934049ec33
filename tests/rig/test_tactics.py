"""Which GEMM kernels the real launcher picks through us, and what it is given as a route map."""

import dataclasses

import pytest
import torch
from packaging.version import Version

import fi_compat as fc
from fi_compat.versions.trtllm.defects import DEFECTS
from tests.rig import descriptors
from tests.rig.direct import call_directly
from tests.rig.matrix import PINS
from tests.support import cases, problems
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import Rule

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
FEW = cases.SMALL.but(experts=8, rule=Rule("Renormalize", 2), hidden=512)
FORMATS = "block", "static", "mxfp8", "nvfp4", "mxfp4"
SIZES = 1, 8, 40, 65, 129, 257, 513, 1025
HANGS = "paired-ctas-hang", "static-tile-64-hangs"


def risks(gemms):
    """Of the kernels that ran, the kinds that are reported to hang on this build."""
    assert gemms
    kinds = {name for gemm in gemms for name in descriptors.hazards(gemm)}
    return {name for name in kinds if DEFECTS[name].present_in(fc.probe())}


def forget(monkeypatch, *names):
    for name in names:
        monkeypatch.setitem(
            DEFECTS, name, dataclasses.replace(DEFECTS[name], spoils=lambda c: False)
        )


def layer_of(rig, format, size=512, **options):
    if not PINS[rig.version].has(format):
        pytest.skip(f"this build has no {format} kernel")
    weights = problems.experts(FEW.experts, size, size, format).weights()
    layer = fc.prepare(weights, fc.SoftmaxRouter(2), "trtllm", **options)

    def run(tokens):
        x = torch.zeros(tokens, size, dtype=torch.bfloat16)
        fc.fp8_moe(x, layer, router_logits=x[:, : FEW.experts])

    return run


def tuning(rig, every_tactic=False):
    from flashinfer.autotuner import autotune

    rig.native.lists_every_tactic = every_tactic
    return autotune(True)


@pytest.fixture(autouse=True)
def _untuned_afterwards(rig, tuner):
    yield
    rig.native.lists_every_tactic = False


@pytest.mark.parametrize("format", FORMATS)
def test_no_kernel_that_may_hang_runs_untuned(rig, gemms, format):
    run = layer_of(rig, format)
    for tokens in SIZES:
        run(tokens)
    assert not risks(gemms)
    assert not [gemm.kernel for gemm in gemms if "splitK" in gemm.kernel and gemm.tokens > 65]


@pytest.mark.parametrize("format", FORMATS)
def test_no_kernel_that_may_hang_runs_in_tuning_or_after_it(rig, gemms, format):
    run = layer_of(rig, format, tune_max_num_tokens=1024)
    with tuning(rig, every_tactic=format in ("block", "static")):
        run(1024)
    for tokens in SIZES:
        run(tokens)
    assert not risks(gemms)


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        (FEW, "plain"),
        (FEW.but("bf16-logits"), "shuffled blocked"),
        (FEW.but("pre-routed"), "shuffled"),
        (FEW.but("bf16-input", format="mxfp4"), "plain"),
    ],
    ids=lambda each: (
        "-".join([each.format, *each.twists.split()]) if isinstance(each, cases.Case) else each
    ),
)
def test_nor_through_the_drop_in(rig, gemms, case, layout):
    calls = [call_for(case.but(tokens=n), layout=layout) for n in (40, 200, 300, 600)]
    for call in calls:
        call.through_drop_in()
    with tuning(rig):
        calls[-1].through_drop_in(tune_max_num_tokens=512)
    assert not risks(gemms)


@pytest.mark.parametrize(
    ("format", "defect"), [("block", HANGS[1]), ("static", HANGS[0]), ("nvfp4", HANGS[0])]
)
def test_such_kernels_run_without_the_remedy(rig, gemms, monkeypatch, format, defect):
    if not DEFECTS[defect].present_in(fc.probe()):
        pytest.skip("this build does not have the defect")
    forget(monkeypatch, *HANGS)
    run = layer_of(rig, format)
    for tokens in SIZES:
        run(tokens)
    assert defect in risks(gemms)


def test_a_large_layer_keeps_the_tile_of_64_that_does_not_hang(rig, gemms):
    layer_of(rig, "block", 1024)(2000)
    assert {gemm.tile_rows for gemm in gemms} == {64}
    assert not risks(gemms)


def test_a_tactic_that_was_tuned_without_us_is_vetted_too(rig, gemms, tuner, monkeypatch):
    if Version(rig.version) < Version("0.6.8"):
        pytest.skip("this build does not find its tuned tactics for block FP8 again")
    # The first tactic with a tile of 64 wins, and that has the static scheduler.
    timing = lambda tuner, runner, inputs, tactic, *rest, **more: 1.0 + (tactic[0] != 64)  # noqa: E731
    monkeypatch.setattr(type(tuner), "_profile_single_kernel", timing)
    call = call_for(FEW.but("bf16-logits", tokens=256))
    call.arguments["tune_max_num_tokens"] = 256
    with tuning(rig):
        call_directly(call, rig.version)
    assert risks(gemms) == {HANGS[1]}
    gemms.clear()
    call.through_drop_in()
    assert not risks(gemms)


def ends_with_its_allocation(gemm):
    """PyTorch's allocator rounds up to 512 bytes, so any other size has room behind it."""
    return gemm.route_map.untyped_storage().nbytes() == gemm.route_map.nbytes and not (
        gemm.route_map.nbytes % 512
    )


@pytest.mark.parametrize("format", ["block", "static", "nvfp4"])
@pytest.mark.parametrize("is_remedied", [True, False])
def test_the_route_map_has_room_behind_it(rig, gemms, monkeypatch, format, is_remedied):
    if not is_remedied:
        forget(monkeypatch, "route-map-overread")
    run = layer_of(rig, format, tune_max_num_tokens=256)
    for tokens in (1, 2, 3, 4, 35, 36, 37, 300, 600):
        run(tokens)
    with tuning(rig):
        run(256)
    run(200)
    first = [gemm for gemm in gemms if gemm.row_to_token]
    assert any(map(ends_with_its_allocation, first)) != is_remedied
