import pytest

from tests.rig.releases import release
from tests.scripts import drift
from tests.support.builds import copy_of, stamped

KNOWN = "0.6.3"


def replaced(old, new):
    return lambda name, text: text.replace(old, new)


@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        (stamped("0.6.3.post1"), None),
        (replaced("enable_pdl", "use_pdl"), "adds use_pdl; drops enable_pdl"),
        (replaced("use_packed_weights", "packed"), "cutlass_fused_moe adds packed; drops use_pack"),
        (replaced("Llama4 = (3,)", "Llama4 = (30,)"), "Llama4 is renumbered from 3 to 30"),
        (replaced("NumNemotronExperts = 512", "NumNemotronExperts = 640"), "640 experts"),
        (replaced("/batched_gemm-", "/batched_gemm-0"), "gives way to"),
        (replaced("E4m3MaxVal", "Largest"), "marker zero-block-nan has no answer"),
    ],
)
def test_only_something_unknown_fails_the_job(tmp_path, capsys, monkeypatch, edit, shown):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path / "summary"))
    build = copy_of(KNOWN, tmp_path / "build", edit)
    assert drift.main([str(build), "--known", str(release(KNOWN))]) == int(bool(shown))
    assert (shown or "No drift") in " ".join(capsys.readouterr().out.split())
    assert (shown or "No drift") in (tmp_path / "summary").read_text()
