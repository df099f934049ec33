"""Each fallback in SGLang's own code, over the build's real Python, with it and with it left out.

No server starts here. See run_sglang_cases.py.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest

from fi_compat.engines import sglang as table
from fi_compat.versions import NEWEST
from tests.engines import sglang_configs, sglang_servers, wheels
from tests.rig.releases import release

pytestmark = pytest.mark.usefixtures("_on_a_cpu")


class Case(NamedTuple):
    model: str
    stage: str = "options"
    gpu: str = "b200"
    options: tuple = ()
    ranks: int = 1
    variables: tuple = ()
    without: str | None = None
    lacking: str | None = None

    def deployment(self):
        settings = dict(zip(self.options[::2], self.options[1::2], strict=False))
        settings |= dict(self.variables)
        return sglang_configs.deployment(self.model, self.gpu, self.ranks, settings)


_BF16_STATE = "--mamba-ssm-dtype", "bfloat16"
_UNTUNED = ("--disable-flashinfer-autotune",)  # Tuning would run MLA, which has no stand-ins.

# Each part, where SGLang needs it, and what SGLang's error then mentions.
_NEEDED = [
    ("MXINT4 kernels", Case("qwen3", "imports"), "trtllm_mxint4_block_scale_moe"),
    ("MXFP8 kernels", Case("qwen3", "imports"), "mm_mxfp8|trtllm_mxint4"),
    ("communication module", Case("qwen3", "imports"), "CommBackend"),
    ("MoE", Case("qwen3", "scheduler"), "Situ"),
    ("autotuning", Case("qwen3", "scheduler"), "autotune_v2"),
    ("bf16 linear layers", Case("qwen3", "scheduler"), "flashinfer.gemm.kernels"),
    ("attention", Case("qwen3", "scheduler"), "multi_ctas_kv_counter"),
    ("MLA", Case("deepseek-v3", "scheduler", options=_UNTUNED), "multi_ctas_kv_counter"),
    ("MLA", Case("deepseek-v2", "version_check"), "minimum required version 0.7.7"),
    ("GDN decode", Case("qwen3-next", "scheduler", options=_BF16_STATE), "GDN kernels are not"),
    ("GDN prefill", Case("qwen3-next", "scheduler", "h100"), "use_cp"),
    ("bf16 MoE", Case("qwen3-bf16", "experts"), "trtllm_bf16_routed_moe"),
    ("MXFP8 MoE", Case("qwen3-mxfp8", "experts"), r"mxfp8_quantize\(\)"),
    ("MXFP8 linear layers", Case("qwen3-mxfp8", "linear"), "mm_mxfp8|mxfp8_quantize"),
    ("quantised input of MXFP4 experts", Case("deepseek-v4", "experts"), r"mxfp8_quantize\(\)"),
    ("CUTLASS MoE", Case("deepseek-v4", "experts", "h100"), "interleave_moe|use_fused_finalize"),
]
_EARLY = Case("qwen3", "child", without="early loading")
_DEFAULTS = [
    Case(model, gpu=gpu, ranks=ranks)
    for model in ("qwen3", "qwen3-next", "deepseek-v3", "deepseek-v4", "llama4")
    for gpu in ("b200", "h100")
    for ranks in (1, 2)
]
_NAMED = [
    Case("qwen3", options=("--decode-attention-backend", "trtllm_mha")),
    Case("qwen3", options=("--attention-backend", "flashinfer")),
    Case("qwen3", options=("--bf16-gemm-backend", "cutedsl")),
    Case("qwen3", options=("--flashinfer-allreduce-fusion-backend", "auto"), ranks=2),
    Case("qwen3", options=("--moe-runner-backend", "flashinfer_trtllm")),
    Case("qwen3", options=("--sampling-backend", "flashinfer")),
    Case("qwen3-bf16", options=("--moe-runner-backend", "flashinfer_trtllm")),
    Case("qwen3-next", gpu="h100", options=("--linear-attn-prefill-backend", "flashinfer")),
    Case("deepseek-v4", variables=(("SGLANG_OPT_USE_FLASHINFER_MHC", "1"),)),
]
_UNASSERTED = Case(
    "qwen3",
    "version_check",
    options=("--attention-backend", "flashinfer"),
    variables=(("SGLANG_SKIP_SGL_KERNEL_VERSION_CHECK", "1"),),
)
_WITHHELD = {
    ("sampling_backend", "pytorch"): Case(
        "qwen3", lacking="flashinfer.sampling.min_p_sampling_from_probs"
    ),
    ("fp8_gemm_runner_backend", "triton"): Case(
        "qwen3",
        variables=(("SGLANG_ENABLE_JIT_DEEPGEMM", "0"),),
        lacking="flashinfer.gemm.gemm_fp8_nt_groupwise",
    ),
}
_results = {}


def _name(case):
    options = (each.lstrip("-") for each in (*case.options, *dict(case.variables)))
    return "-".join([case.model, case.gpu, f"tp{case.ranks}", *options])


def _fails(judge, part, case):
    findings = judge.findings(case.deployment())
    return any(each.failure for each in findings if each.decision.part == part)


def _cases(judge, is_thorough):
    yield from (*_DEFAULTS, *_NAMED, _UNASSERTED, *_WITHHELD.values())
    if is_thorough:
        needed = [(part, case) for part, case, _ in _NEEDED if _fails(judge, part, case)]
        yield from (each for part, case in needed for each in (case, case._replace(without=part)))
        yield from [_EARLY] * _fails(judge, "MXFP8 kernels", _EARLY)


def _parameters(cases):
    """Each GPU costs a process of its own."""
    return [
        pytest.param(each, id=_name(each), marks=[pytest.mark.thorough] * (each.gpu != "b200"))
        for each in cases
    ]


@pytest.fixture
def judge(engine, version):
    return sglang_configs.judge(engine, version)


@pytest.fixture
def result_of(judge, environment, tmp_path, request):
    """The first case on a GPU runs all the others on it."""
    selected = (each for each in request.session.items if each.path == request.path)
    is_thorough = any(each.get_closest_marker("thorough") for each in selected)

    def describe(case):
        sglang_configs.write(case.model, tmp_path / case.model)
        arguments = "--model-path", tmp_path / case.model, "--load-format", "dummy"
        arguments += *sglang_servers.OPTIONS, "--tp-size", case.ranks, *case.options
        return case._asdict() | {"arguments": list(map(str, arguments))}

    def result_of(case):
        if case not in _results:
            every_case = dict.fromkeys(_cases(judge, is_thorough))
            cases = [each for each in every_case if each.gpu == case.gpu]
            _results.update(dict.fromkeys(cases))
            (tmp_path / "cases.json").write_text(json.dumps(list(map(describe, cases))))
            subprocess.run(
                [sys.executable, "-m", "tests.engines.run_sglang_cases", tmp_path],
                env=environment | {"RIG_GPU": case.gpu},
                cwd=tmp_path,
                check=True,
                timeout=900,
            )
            results = json.loads((tmp_path / "results.json").read_text())
            _results.update(zip(cases, results, strict=True))
        assert _results[case], "the process that ran the cases failed in an earlier test"
        return _results[case]

    return result_of


@pytest.mark.thorough
@pytest.mark.parametrize(("part", "case", "mention"), _NEEDED, ids=[each[0] for each in _NEEDED])
def test_each_fallback_is_needed_and_enough(result_of, judge, part, case, mention):
    if not _fails(judge, part, case):
        pytest.skip("SGLang does without it on this build")
    if part == "MoE" and judge.finding(table.MOE[0]).failure == "ImportError":
        pytest.skip("this build has no enum of activations, so SGLang gets ours, with them all")
    assert re.search(mention, result_of(case._replace(without=part))["error"] or "")
    error = result_of(case)["error"]
    if case.stage in ("experts", "linear") and error:  # It got as far as a kernel of its own.
        assert re.match(r"NotImplementedError: (deep_gemm|\w*marlin)\S* has no stand-in", error)
    else:
        assert error is None


@pytest.mark.thorough
def test_a_child_needs_the_plug_in_before_its_imports(result_of, judge):
    if not _fails(judge, "MXFP8 kernels", _EARLY):
        pytest.skip("this build has all that SGLang imports")
    assert result_of(_EARLY)["error"] == "ChildProcessError: status 1"


@pytest.mark.parametrize("case", _parameters(_DEFAULTS))
def test_the_forecast_is_what_sglang_then_takes(result_of, judge, case):
    result, deployment = result_of(case), case.deployment()
    findings = {each.decision.part: each for each in judge.findings(deployment)}
    outcomes = {part: each.outcome(deployment) for part, each in findings.items()}
    assert result["error"] is None
    assert result["fallbacks"].keys() == {part for part in outcomes if outcomes[part] == "fallback"}
    options = result["options"]
    attention = outcomes.get("attention", outcomes.get("MLA"))
    assert options["attention_backend"].startswith("trtllm") == (attention == "fits")
    if attention == "fallback":
        assert options["attention_backend"] == ("fa4" if case.model == "qwen3" else "triton")
        assert options["attention_backend"] in result["fallbacks"].values()
    is_fused = options["flashinfer_allreduce_fusion_backend"] is not None
    assert is_fused == (outcomes.get("all-reduce fusion") == "fits")
    has_flashinfer_moe = "MoE" in outcomes or outcomes.get("CUTLASS MoE") == "fits"
    assert options["moe_runner_backend"].startswith("flashinfer") == has_flashinfer_moe
    assert options["sampling_backend"] == "flashinfer"


@pytest.mark.parametrize("case", _parameters(_NAMED))
def test_a_named_choice_is_kept_or_refused(result_of, judge, case):
    result, deployment = result_of(case), case.deployment()
    refusals = [text for each in judge.findings(deployment) if (text := each.refusal(deployment))]
    if refusals:
        assert result["error"] == f"SystemExit: {refusals[0]}"
        assert "=".join(case.options or case.variables[0]) in refusals[0]
    else:
        assert result["error"] is None
        assert not case.options or case.options[1] in result["options"].values()


def test_a_user_may_turn_off_sglangs_check_of_the_version(result_of):
    result = result_of(_UNASSERTED)
    assert result["error"] is None
    assert result["options"]["attention_backend"] == "flashinfer"


@pytest.mark.parametrize(("field", "value"), _WITHHELD)
def test_what_every_release_has_would_fall_back_too(result_of, field, value):
    assert result_of(_WITHHELD[field, value])["options"][field] == value


def test_it_stops_where_sglang_has_moved_its_options(judge, engine, environment, tmp_path):
    published = wheels.python_of(engine) / "sglang"
    shutil.copytree(published, tmp_path / "sglang", copy_function=os.symlink)
    pipeline = tmp_path / "sglang" / table.RESOLUTION.file
    text = pipeline.read_text().replace(table.STEP, "another_step")
    pipeline.unlink()
    pipeline.write_text(text)
    path = os.pathsep.join(map(str, [tmp_path, release(environment["RIG_FLASHINFER"])]))
    done = subprocess.run(
        [sys.executable, "-c", "from fi_compat.integrations import plugin; plugin.sglang()"],
        env=environment | {"PYTHONPATH": path},
        capture_output=True,
        text=True,
    )
    if judge.finding(table.TRTLLM_ATTENTION).failure:
        assert done.returncode == 1
        assert "cannot find where SGLang" in done.stderr
        assert "start with --attention-backend triton" in done.stderr
    elif environment["RIG_FLASHINFER"] == str(NEWEST):
        assert (done.returncode, done.stderr) == (0, "")
    else:
        pytest.skip("the builds before and after this one show it")
