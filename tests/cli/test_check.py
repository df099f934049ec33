import pytest

from fi_compat.spec import gpus
from tests.rig.releases import release
from tests.support.builds import copy_of


@pytest.mark.parametrize(
    ("version", "flags", "finding"),
    [
        ("0.4.1", "--gpu b200 --require trtllm", None),
        ("0.4.1", "--gpu b200 --require native", "at most 128 experts"),
        ("0.5.0", "--gpu b200 --require native --tp 8 --ep 2", None),
        ("0.5.0", "--gpu h100", None),
        ("0.5.0", "--gpu h100 --require trtllm", "H100 is sm_90"),
        ("0.5.0", "--gpu a100", "needs FP8 tensor cores"),
    ],
)
def test_silent_unless_there_is_a_finding(cli, version, flags, finding):
    model = "--model", "qwen3-next-80b"
    status, out, err = cli("check", *model, "--flashinfer", release(version), *flags.split())
    assert (status, out, bool(err)) == (int(bool(finding)), "", bool(finding))
    assert (finding or "") in err


def test_a_problem_fails_the_gate_even_if_triton_can_run(cli, tmp_path):
    folder = copy_of("0.6.3", tmp_path, lambda name, text: None if "core" in name else text)
    status, _, err = cli("check", "--model", "kimi-k2", "--flashinfer", folder, "--gpu", "h100")
    assert (status, "Install flashinfer-python" in err) == (1, True)


def test_without_a_gpu_it_judges_for_a_b200_and_says_so(cli, monkeypatch):
    monkeypatch.setattr(gpus, "current", lambda: None)
    flags = "--flashinfer", release("0.6.3"), "--require", "trtllm"
    status, _, err = cli("check", "--model", "kimi-k2", *flags)
    assert (status, "judging for a B200" in err) == (0, True)


def test_an_unknown_requirement_suggests_the_nearest(cli):
    status, _, err = cli("check", "--model", "kimi-k2", "--require", "trtlm")
    assert (status, "Did you mean 'trtllm'?" in err) == (2, True)


@pytest.mark.parametrize(
    ("version", "flags", "objection"),
    [
        ("0.6.8", "--model llama4-scout", "per-tensor-arity"),
        ("0.7.8", "--model deepseek-v2-lite --tp 8", "multiple of 64, not 176"),
    ],
)
def test_weights_that_only_prepare_can_repack_fail_for_the_drop_in(cli, version, flags, objection):
    flags = *flags.split(), "--flashinfer", release(version), "--gpu", "b200"
    status, _, err = cli("check", *flags, "--require", "trtllm")
    assert (status, "through the drop-in" in err, objection in err) == (1, True, True)
    assert cli("check", *flags, "--require", "trtllm", "--through", "prepare") == (0, "", "")
    assert cli("check", *flags) == (0, "", "")
    assert objection in " ".join(cli("report", *flags)[1].split("drop-in functions")[1].split())
