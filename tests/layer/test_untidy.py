"""Our own backends on input that nobody has tidied."""

import pytest

from tests.support import untidy


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", untidy.MODELS, ids=lambda case: case.name)
def test_no_row_is_wrong(case, device, request):
    tokens = request.config.getoption("--untidy-tokens")
    counts, worst, _ = untidy.judge(case, tokens, device)
    print(f"{case.name} on {device}: {dict(counts)}, worst {worst:.3f}")
    assert not untidy.wrong_rows(counts)
    assert counts["judged"] >= tokens
