"""A replay gives each kernel the arguments that its path chooses for the call's real tensors."""

import dataclasses
import functools
import hashlib
import types
from unittest import mock

import pytest
import torch

import fi_compat as fc
from fi_compat.spec import LayerSpec, Routing, gpus, round_up
from fi_compat.tensors import Batch, as_stored
from fi_compat.weights import format_of
from tests.support import cases, oracle, problems

pytest.importorskip("triton")
EXPERTS, TOP_K, HIDDEN, INNER = 4, 2, 128, 1024
FORMATS = "block", "per-channel", "per-tensor", "mxfp4", "nvfp4", "mxfp8"


@pytest.fixture
def device(monkeypatch):
    """It notes what is compiled and launched. All scratch memory starts at one address."""
    from fi_compat.kernels.common import language, replaying
    from fi_compat.kernels.sm90 import driver, kernel

    def compile(launch):
        noted.compiled += 1
        by_grid = mock.MagicMock()
        by_grid.__getitem__ = lambda _, grid: (
            lambda *values, stream: noted.launches.append((launch.function, grid, values))
        )
        return by_grid

    def loaded(variant, device):
        return mock.Mock(launch=lambda packed, *rest: noted.launches.append((variant, packed)))

    noted = types.SimpleNamespace(compiled=0, launches=[])
    noted.scratch = torch.empty(2**24, dtype=torch.uint8)
    monkeypatch.setattr(language.Launch, "compile", compile)
    monkeypatch.setattr(kernel, "loaded", loaded)
    monkeypatch.setattr(driver, "hindrance", lambda: None)
    monkeypatch.setattr(
        driver, "tensor_map", lambda *described: hashlib.sha512(repr(described).encode()).digest()
    )
    monkeypatch.setattr(replaying, "torch", mock.Mock(uint8=torch.uint8))
    replaying.torch.empty.side_effect = lambda size, **options: noted.scratch[:size]
    monkeypatch.setattr(replaying, "shared_by", functools.cache(replaying.shared_by.__wrapped__))
    return noted


def layer_of(format="block", gpu="h100"):
    """Return a runner, and weights that lie where no other layer's do."""
    from fi_compat.backends.triton.runner import TritonRunner

    activation = cases.GPT_OSS if format == "mxfp4" else oracle.PLAIN
    stored = problems.experts(EXPERTS, HIDDEN, INNER, format, "cpu", activation)
    weights = dataclasses.replace(stored, tensors=[*map(torch.clone, stored.tensors)]).weights()
    routing = Routing("softmax", TOP_K, True)
    spec = LayerSpec(format_of(weights), EXPERTS, EXPERTS, 0, HIDDEN, INNER, routing)
    if format == "mxfp4":
        terms = frozenset(("alpha", "beta", "limit", "gate_up_bias", "down_bias"))
        spec = dataclasses.replace(spec, terms=terms)
    return TritonRunner(spec, gpus.named(gpu)), as_stored(weights, None)


def calls(tokens):
    """Each differs from the first in one way that a kernel's arguments depend on."""
    x = torch.empty(tokens, HIDDEN, dtype=torch.bfloat16)
    logits = torch.empty(tokens, EXPERTS)
    shifted = torch.empty(logits.numel() + 1)[1:].view_as(logits)
    ids, weights = torch.empty(tokens, TOP_K, dtype=torch.int32), torch.empty(tokens, TOP_K)
    for given in (logits, logits.half(), logits.T.contiguous().T, shifted):
        yield Batch(x, None, given), torch.empty_like(x)
    yield Batch(x, None, logits), x
    yield Batch(x.half(), None, logits), x.half()
    yield Batch(x, None, None, ids, weights), torch.empty_like(x)
    # Tensors that share memory in one call need not in the next.
    yield Batch(x, None, None, ids, ids.view(torch.float32)), torch.empty_like(x)


def launch_directly(runner, tensors, batch, out, device):
    """Return how many bytes of scratch memory that took."""
    from fi_compat.kernels.common import configs
    from fi_compat.kernels.common.scratch import Scratch
    from tests.kernels import unrecorded

    def allocate(size):
        start = round_up(ends[-1], 128)
        ends.append(start + size)
        return device.scratch[start : ends[-1]]

    ends, config = [0], configs.for_tokens(runner._steps, len(out))
    scratch = Scratch(allocate, None if out is batch.x else out)
    given = runner._operands(tensors, batch, out, config)
    unrecorded.run(runner._launchers[type(config)], given, config, scratch)
    return ends[-1]


@pytest.mark.parametrize("gpu", ["h100", "sm_89"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_replay_passes_what_a_direct_launch_does(format, gpu, device):
    from fi_compat.kernels.common import replaying

    for runner, tensors in [layer_of(format, gpu) for _ in range(2)]:
        for tokens in (1, 20, 300):
            for batch, out in reversed([*calls(tokens)]):
                runner(tensors, batch, out)
                replayed, device.launches = device.launches, []
                needed = launch_directly(runner, tensors, batch, out, device)
                assert len(replayed) >= 3
                assert replayed == device.launches
                assert replaying.torch.empty.call_args.args == (needed,)
                device.launches = []


def test_layers_that_are_alike_share_their_recordings(device):
    compiled = []
    for runner, tensors in (layer_of(), layer_of(), layer_of("per-channel")):
        before = device.compiled
        runner(tensors, *next(calls(20)))
        compiled.append(device.compiled - before)
    assert compiled == [3, 0, 3]
    assert len(device.launches) == 3 * 4


def test_only_so_many_recordings_are_kept(device, monkeypatch):
    monkeypatch.setattr("fi_compat.kernels.common.replaying._MOST_KEPT", 3)
    runner, tensors = layer_of()
    kept = []
    for tokens in range(20, 30):
        runner(tensors, *next(calls(tokens)))
        kept.append(len(runner._recordings._kept))
    assert max(kept) == 3


def test_a_tensor_on_another_device_is_not_launched_by_its_address(device):
    runner, tensors = layer_of()
    moved = tensors._replace(router_bias=torch.empty(EXPERTS, device="meta"))
    with pytest.raises(fc.InputError, match="is on meta, and the batch is on cpu"):
        runner(moved, *next(calls(20)))
    assert not device.launches


def test_a_path_cannot_pass_a_kernel_what_it_computed_itself():
    from fi_compat.kernels.common import addresses

    given = addresses.stand_in(0, 0, torch.float32, (4,), (1,))
    assert addresses.Relocatable([given[1:], 7]).at([4096]) == [4100, 7]
    with pytest.raises(AssertionError, match="no values"):
        addresses.Relocatable([given.clone()])
