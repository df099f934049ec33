"""SGLang's server on an H100 with its CUTLASS MoE runner, which it gives per-tensor FP8."""

import dataclasses

import pytest

from fi_compat.versions import NEWEST
from tests.engines import verdicts
from tests.engines.sglang_servers import PROMPTS
from tests.engines.test_sglang_server import serve  # noqa: F401
from tests.engines.test_vllm_cutlass import PER_TENSOR, WAYS

pytestmark = [pytest.mark.thorough, pytest.mark.usefixtures("_on_a_cpu")]

MODEL = dataclasses.replace(PER_TENSOR, saved_as="ModelOpt static")
# Its default attention on an H100 has no stand-in.
OPTIONS = "--moe-runner-backend", "flashinfer_cutlass", "--attention-backend", "triton"


@pytest.mark.parametrize("way", WAYS)
def test_it_serves(serve, way):  # noqa: F811
    log, answers, tapes = serve(MODEL, *OPTIONS, RIG_GPU="h100", RIG_CUTLASS=way)
    assert verdicts.blocks_are_right(MODEL, tapes["blocks"])
    assert verdicts.answers_are_right(MODEL, PROMPTS, answers)
    assert f"128 experts, top-8: {WAYS[way]}" in log


def test_without_the_plug_in_gate_and_up_change_places(serve, version):  # noqa: F811
    if version != str(NEWEST):
        pytest.skip("SGLang starts by itself on the newest build")
    _, _, tapes = serve(MODEL, *OPTIONS, RIG_GPU="h100", FI_COMPAT_PLUGIN="")
    assert not verdicts.blocks_are_right(MODEL, tapes["blocks"])
