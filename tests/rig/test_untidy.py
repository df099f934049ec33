"""Default settings on input that nobody has tidied. `--untidy-tokens` makes the run long."""

import pytest
from packaging.version import Version

from tests.support import cases, untidy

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
