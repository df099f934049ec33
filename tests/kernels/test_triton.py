"""The triton backend on a GPU."""

import os
import subprocess
import sys

import pytest
import torch

import fi_compat as fc
from fi_compat.backends.trtllm import staging
from fi_compat.weights import tensors_of
from tests.fused_moe.engine_calls import ENGINE_CALLS, check_engine_call
from tests.kernels import activation_cases, extreme_cases, repair_cases
from tests.kernels.hopper_cases import HOPPER_CASES, VARIANTS
from tests.kernels.staging_cases import STAGING_CASES, assert_same_staging
from tests.rig.matrix import ROOT
from tests.scripts.sanitizer import assert_clean
from tests.support import cases, graphs, problems, stalls
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import assert_right

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")]
FORMATS = ("block", "static", "per-tensor", "per-channel")
MORE_CASES = [
    *(
        cases.SMALL.but(twists, format=format, tokens=tokens, hidden=hidden, inner=inner)
        for format, hidden, inner in [
            ("block", 1152, 384),
            ("per-channel", 256, 128),
            ("per-channel", 144, 48),
            ("per-tensor", 2064, 176),
        ]
        for tokens, twists in [(1, "quantized"), (14, "padding"), (150, ""), (3000, "quantized")]
    ),
    # A rank's few tokens, with fewer local choices than it expects, and with more.
    *(
        cases.QWEN3.but(twists, format=format, share=(16, 16), tokens=tokens, inner=384)
        for format in ("block", "nvfp4")
        for tokens, twists in [(1, ""), (2, "fp16"), (8, ""), (7, "pre-routed odd-ids one-expert")]
    ),
    cases.LLAMA4.but("pre-routed one-expert", tokens=2, share=(0, 4)),
    # With long rows, its tokens go through each strip together.
    *(
        cases.QWEN3.but(twists, share=(16, 16), tokens=7, hidden=4096, inner=256)
        for twists in ("padding", "pre-routed odd-ids one-expert")
    ),
    cases.SMALL.but(tokens=81_920),
    cases.SMALL.but("padding", tokens=6, format="per-channel"),
]


# One for each row of the tables of tile sizes.
ACTIVATION_CASES = [
    cases.ACTIVATION_CASE.but(
        twists, format=format, activation=activation, tokens=tokens, hidden=hidden, inner=inner
    )
    for format, activation, hidden, inner in [
        ("block", cases.GPT_OSS, 512, 128),
        ("per-channel", cases.GEGLU, 352, 176),
        ("nvfp4", cases.RELU2, 2688, 464),
        ("mxfp4", cases.GPT_OSS, 2880, 352),
        ("mxfp8", cases.CLAMPED, 512, 256),
        ("block", cases.STEP, 512, 256),
        ("nvfp4", cases.STEP, 512, 256),
    ]
    for tokens, twists in [(2, ""), (14, "padding"), (40, ""), (150, ""), (1500, "padding")]
]


@pytest.mark.parametrize("case", activation_cases.CASES + ACTIVATION_CASES, ids=str)
def test_activations_and_microscaled_formats(case):
    assert_right(*cases.run(case, "cuda", backend="triton", self_check=False)[1:])


@pytest.mark.parametrize("case", activation_cases.DROP_IN_CASES, ids=str)
def test_activations_and_microscaled_formats_through_the_drop_in(case):
    activation_cases.check_drop_in(case, "cuda")


@pytest.mark.parametrize("case", cases.CASES + MORE_CASES + HOPPER_CASES + VARIANTS, ids=str)
def test_case(case):
    assert_right(*cases.run(case, "cuda", backend="triton", self_check=False)[1:])


@pytest.mark.parametrize(("case", "size"), extreme_cases.ALL_SIZES, ids=str)
def test_huge_and_tiny_input(case, size):
    extreme_cases.check_input_of_size(case, size, "cuda")


@pytest.mark.parametrize(("case", "gate"), extreme_cases.GATES, ids=str)
def test_a_row_whose_gates_are_all_low(case, gate):
    extreme_cases.check_gates_near(case, gate, "cuda")


@pytest.mark.parametrize("tokens", [40, 300])
@pytest.mark.parametrize("format", ["block", "per-tensor", "per-channel"])
def test_a_long_sum_whose_products_all_have_one_sign(format, tokens):
    extreme_cases.check_one_sign(extreme_cases.SMALL.but(format=format, tokens=tokens), "cuda")


def test_graphs_with_the_drivers_own_allocator():
    """PyTorch picks its allocator once, so this takes a process of its own."""
    environment = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    command = sys.executable, "-m", "tests.kernels.async_allocator"
    subprocess.run(command, cwd=ROOT, env=environment, check=True)


def test_random_case(seed):
    case = cases.random_case(seed, formats=FORMATS)
    assert_right(*cases.run(case, "cuda", backend="triton", self_check=False)[1:])


@pytest.mark.parametrize(("setup", "case"), STAGING_CASES, ids=lambda each: str(each)[:24])
def test_fused_staging_is_the_pytorch_staging(setup, case):
    from fi_compat.backends.trtllm import triton_staging

    assert_same_staging(triton_staging, staging, setup, case, "cuda")


@pytest.mark.parametrize("name", ENGINE_CALLS)
def test_drop_in_call(name, monkeypatch):
    monkeypatch.setenv("FI_COMPAT_BACKEND", "triton")
    monkeypatch.setenv("FI_COMPAT_SELF_CHECK", "0")
    check_engine_call(name, "cuda", lambda call: call.through_drop_in())


@pytest.mark.parametrize("layout", ["plain", "shuffled blocked", "per-tensor"])
@pytest.mark.parametrize("tokens", [1, 2000])
def test_flashinfer_layouts_are_read_in_place(layout, tokens, monkeypatch):
    monkeypatch.setenv("FI_COMPAT_BACKEND", "triton")
    format = "static" if layout == "per-tensor" else "block"
    call = call_for(cases.SMALL.but(tokens=tokens, inner=256, format=format), "cuda", layout)
    assert_right(call.through_drop_in(), call.expected)


@pytest.mark.parametrize("tokens", [1, 40, 3000])
def test_every_run_gives_the_same_bits(tokens):
    layer, batch = graphs.layer_for(cases.NEXT, "cuda", backend="triton")
    inputs, _ = batch(tokens, 0)
    first, *others = (fc.fp8_moe(layer=layer, **inputs) for _ in range(20))
    assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("format", ["block", "per-channel", "mxfp4"])
def test_the_output_may_be_the_input_although_it_otherwise_serves_as_scratch(format):
    case = cases.SMALL.but(format=format, hidden=2048)
    layer, batch = graphs.layer_for(case, "cuda", backend="triton", self_check=False)
    inputs, expected = batch(3000, 0)
    assert_right(fc.fp8_moe(layer=layer, **inputs, out=inputs["x"]), expected)


@pytest.mark.parametrize("format", ["block", "per-channel", "mxfp4"])
def test_batch_invariance(format):
    def differing_batches(**options):
        case = cases.SMALL.but(format=format, hidden=512, inner=256)
        layer, batch = graphs.layer_for(case, "cuda", self_check=False, **options)
        inputs, expected = batch(3000, 0)
        whole = fc.fp8_moe(layer=layer, **inputs)
        assert_right(whole, expected)

        def alone(rows):
            return fc.fp8_moe(layer=layer, **{name: each[rows] for name, each in inputs.items()})

        pieces = [slice(17, 17 + tokens) for tokens in (1, 2, 9, 64, 700)]
        return [rows for rows in pieces if not torch.equal(alone(rows), whole[rows])]

    assert differing_batches(batch_invariant=True) == []
    # MXFP4's activations are never rounded to FP8, so by default its batches may well agree.
    assert format == "mxfp4" or differing_batches(backend="triton")


@pytest.mark.parametrize(
    "case",
    [cases.NEXT.but(format=each) for each in ("mxfp8", "mxfp4")] + [cases.SMALL.but(inner=1024)],
)
def test_the_self_check_reaches_the_kernels_for_long_batches(case, monkeypatch):
    from fi_compat.backends.triton import runner
    from fi_compat.kernels.common import configs

    run, shorter = runner.TritonRunner.run, (16, 32)

    def wrong_when_long(self, tensors, batch, out, config):
        long = isinstance(config, configs.Grouped) and config.gate_up.rows not in shorter
        long = long or (isinstance(config, configs.Hopper) and config == self._steps[-1].config)
        return run(self, tensors, batch, out, config).mul_(1 + long)

    monkeypatch.setattr(runner.TritonRunner, "run", wrong_when_long)
    with pytest.raises(fc.FiCompatError, match="self-check failed"):
        cases.run(case, "cuda", backend="triton")


@pytest.mark.parametrize(
    "case",
    [
        cases.NEXT,
        cases.DEEPSEEK.but(tokens=1),
        HOPPER_CASES[0],
        cases.ACTIVATION_CASE.but(format="mxfp4"),
    ],
    ids=str,
)
def test_replay_with_changed_inputs(case):
    graphs.check_replay(case, backend="triton", self_check=False)


@pytest.mark.usefixtures("compiling_ahead")
@pytest.mark.parametrize("format", ["block", "static", "mxfp4"])
def test_nothing_is_compiled_after_prepare(format):
    case = cases.SMALL.but(format=format, hidden=640)  # No other test has compiled for this size.
    with stalls.compilations() as at_load:
        layer, _ = graphs.layer_for(case, "cuda", backend="triton", self_check=False)
    assert at_load
    assert stalls.compiled_while_serving(layer, case, "cuda") == []


def test_one_compilation():
    graphs.check_one_compilation(
        cases.SMALL, "cuda", "inductor", backend="triton", self_check=False
    )


def test_threads_and_streams():
    graphs.check_threads_and_streams(cases.SMALL, backend="triton", self_check=False)


def test_without_dependent_launch():
    assert_right(*cases.run(cases.NEXT, "cuda", backend="triton", enable_pdl=False)[1:])


def test_a_layer_holds_one_copy_of_the_weights():
    weights = problems.experts(128, 256, 128, "block", "cuda").weights()
    size = sum(each.nbytes for each in tensors_of(weights).values())
    before = torch.cuda.memory_allocated()
    layer = fc.prepare(weights, fc.SoftmaxRouter(8), "triton", self_check=False)
    assert layer.plan.backend == "triton"
    assert size <= torch.cuda.memory_allocated() - before < 1.1 * size


@pytest.mark.parametrize("layout", repair_cases.LAYOUTS)
def test_rows_of_nan_are_computed_again(layout):
    repair_cases.check_repair(layout, "cuda")


@pytest.mark.parametrize("tool", ["memcheck", "initcheck"])
def test_clean_under_the_sanitizer(tool, request):
    assert_clean(tool, "triton", request.config.getoption("--random-cases"))
