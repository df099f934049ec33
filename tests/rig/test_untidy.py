"""Default settings on input that nobody has tidied. `--untidy-tokens` makes the run long."""

import dataclasses

import pytest
import torch
from packaging.version import Version

import fi_compat as fc
from tests.rig.known_gaps import is_among
from tests.support import cases, oracle, problems, untidy

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")


@pytest.mark.parametrize(
    "case", untidy.MODELS + untidy.OTHERS, ids=lambda c: f"{c.name}-{c.format}"
)
def test_no_row_is_wrong(computing_rig, case, request, monkeypatch, compiling_ahead):
    tokens = request.config.getoption("--untidy-tokens")
    if computing_rig.level == "hopper":
        monkeypatch.delenv("FI_COMPAT_SELF_CHECK")
    elif case in untidy.OTHERS and Version(computing_rig.version) > Version("0.6.3"):
        pytest.skip("from here on these take the same ways as the others")
    counts, worst, backends = untidy.judge(case, tokens, computing_rig.device)
    print(f"{computing_rig.version} {case.name} {case.format}: {dict(counts)}, worst {worst:.3f}")
    assert not untidy.wrong_rows(counts)
    assert counts["judged"] >= tokens
    assert backends == {"trtllm"}


@pytest.mark.parametrize(
    ("case", "first", "last"),
    [(cases.QWEN3, "0.4.1", "0.6.7"), (cases.NEXT, "0.5.0", "0.6.6")],
    ids=["logits-rounded", "last-experts-capped"],
)
def test_rows_are_wrong_with_flashinfer_s_routing(computing_rig, case, first, last, monkeypatch):
    if not Version(first) <= Version(computing_rig.version) <= Version(last):
        pytest.skip("this build does not have the defect")
    monkeypatch.setenv("FI_COMPAT_ROUTING", "native")
    if case is cases.NEXT:  # Rounding alone would spoil rows too.
        raw = untidy.logits
        monkeypatch.setattr(untidy, "logits", lambda *arguments: raw(*arguments).bfloat16())
    counts, _, _ = untidy.judge(case, 24, computing_rig.device, routing="native")
    assert counts["wrong through prepare"]
    assert counts["wrong through drop-in"]


@pytest.mark.parametrize("experts", [380, 384, 388, 500])
@pytest.mark.parametrize("top_k", [1, 2, 3, 5, 8, 9, 10])
def test_the_last_experts_are_kept_at_any_top_k(computing_rig, experts, top_k):
    """Spare columns come last too, and the fewer the choices, the more of them are picked."""
    if not is_among(computing_rig.version, ">=0.5.0,<=0.6.6"):
        pytest.skip("this build does not have the defect")
    device, rule = computing_rig.device, dataclasses.replace(cases.NEXT.rule, top_k=top_k)
    stored = problems.experts(experts, 128, 128, "block", device)
    layer = fc.prepare(stored.weights(), problems.router_for(rule, None), "trtllm")
    x = problems.activations(4, 128, device)
    logits = torch.randn(4, experts, generator=problems.generator(0)).to(device)
    logits[:2, -16:] += 5
    weights, ids, _ = oracle.route(rule, logits, None, torch.float32)
    expected = oracle.experts(x, *stored.dense, ids, weights)
    oracle.assert_right(fc.fp8_moe(x, layer, router_logits=logits), expected)
