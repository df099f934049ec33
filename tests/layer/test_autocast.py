"""`torch.autocast` changes neither a result's type nor its bits."""

import pytest
import torch

import fi_compat as fc
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.registry import REFERENCE
from fi_compat.layer import self_check
from tests.support import problems

pytestmark = pytest.mark.filterwarnings("ignore::fi_compat.FiCompatWarning")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROUTERS = [
    fc.SoftmaxRouter(2, False),
    fc.SigmoidRouter(2, torch.linspace(0, 0.1, 8), 4, 2, 2.5),
    fc.SqrtSoftplusRouter(2),
]


def assert_unchanged(device, compute):
    expected = compute()
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            got = compute()
            assert torch.is_autocast_enabled(device)
        for first, second in zip(got, expected, strict=True):
            assert first.dtype == second.dtype
            assert torch.equal(first, second)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_layer(device, backend, dtype):
    weights, random = problems.experts(8, 128, 128, device=device).weights(), problems.generator(0)
    x = problems.activations(5, 128, device).to(dtype)
    logits = torch.randn(5, 8, generator=random).to(device, dtype)
    ids = torch.randint(8, (5, 5), generator=random).to(device)

    def compute():
        layer = fc.prepare(weights, ROUTERS[0], backend)
        return [fc.fp8_moe(x, layer, router_logits=logits)] + [
            fc.fp8_moe(x, layer, topk_ids=ids[:, :width], topk_weights=logits[:, :width])
            for width in (1, 2, 5)
        ]

    assert_unchanged(device, compute)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("router", ROUTERS, ids=lambda each: type(each).__name__)
def test_a_router(device, router):
    logits = torch.randn(5, 8, generator=problems.generator(0)).to(device, torch.float16)
    assert_unchanged(device, lambda: router.select_experts(logits))


def test_no_backend_and_no_self_check_runs_under_it(monkeypatch):
    """A CPU's autocast leaves sums alone, so only this shows there what a GPU's would reach."""

    def watched(owner, name):
        def watching(*arguments):
            seen.append((name, torch.is_autocast_enabled("cpu")))
            return function(*arguments)

        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, watching)

    seen, weights = [], problems.experts(8, 128, 128).weights()
    zeros = fc.BlockFp8Weights.quantize(torch.zeros(8, 256, 128), torch.zeros(8, 128, 128))
    monkeypatch.setattr(REFERENCE, "is_reference", False)  # So that it is self-checked.
    watched(ReferenceRunner, "__call__")
    watched(type(REFERENCE), "load")
    watched(self_check, "run")
    with torch.autocast("cpu"):
        layer = fc.prepare(zeros, ROUTERS[0], self_check=True)
        layer.update(weights)
        choice = {"topk_ids": torch.zeros(5, 5).int(), "topk_weights": torch.ones(5, 5)}
        fc.fp8_moe(problems.activations(5, 128), layer, **choice)
    assert seen.count(("run", False)) == 2
    assert set(seen) == {("__call__", False), ("load", False), ("run", False)}
