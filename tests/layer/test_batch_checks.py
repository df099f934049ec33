"""One checker judges every batch. The shortcut past it must accept nothing that it refuses."""

import dataclasses
import random

import pytest
import torch

import fi_compat as fc
from fi_compat.backends.trtllm.fast_path import FastPath
from fi_compat.layer.batch_checks import BatchChecker
from fi_compat.spec import LayerSpec, Routing, formats
from fi_compat.tensors import ExpertTensors, Projection
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.call_setup import CallSetup

CPU, FP8, BF16 = torch.device("cpu"), torch.float8_e4m3fn, torch.bfloat16
HIDDEN, EXPERTS = 256, 8
_CALIBRATED = Projection(torch.empty(0), input_scale=torch.ones(1, 1))
TENSORS = ExpertTensors(_CALIBRATED, _CALIBRATED)
CHANGES = (
    *(lambda t, dtype=dtype: t.to(dtype) for dtype in (FP8, BF16, torch.half, torch.float32)),
    lambda t: t.double(),
    lambda t: t[1:].clone(),
    lambda t: t[:, 1:].clone(),
    lambda t: t[:0],
    lambda t: t[:, :0],
    lambda t: t[0],
    lambda t: t[None],
    lambda t: t[:1].expand(t.shape),
    lambda t: t.T.contiguous(),
    lambda t: t.T.contiguous().T,
    lambda t: t.to("meta"),
    lambda t: torch.empty(t.shape, dtype=t.dtype, layout=torch.sparse_coo),
    lambda t: t.float().numpy(),
    lambda t: None,
)


def layer(format, drop_in, score="softmax"):
    spec = LayerSpec(format, EXPERTS, EXPERTS, 0, HIDDEN, 128, Routing(score, 2))
    return dataclasses.replace(spec, static_scales=format.calibrated, drop_in=drop_in)


@pytest.mark.parametrize("drop_in", [False, True])
@pytest.mark.parametrize("format", [formats.BLOCK_FP8, formats.PER_TENSOR_FP8], ids=repr)
def test_whatever_the_shortcut_accepts_the_checker_accepts(format, drop_in):
    spec, kernel, draw = layer(format, drop_in), kernels.for_format(format), random.Random(0)
    setup = CallSetup("native", kernel, "Renormalize", EXPERTS, 2, 2, 1, EXPERTS, max_tokens=64)
    shortcut, checker, accepted = FastPath(spec, setup, CPU), BatchChecker(spec, CPU), 0
    for _ in range(2000):
        tokens = draw.choice((1, 2, 3))
        given = [
            torch.empty(tokens, HIDDEN, dtype=FP8),
            torch.empty(HIDDEN // 128, tokens),
            torch.empty(tokens, EXPERTS, dtype=BF16),
            torch.empty(tokens, HIDDEN, dtype=BF16),
        ]
        changed = draw.sample(range(4), draw.choice((0, 1, 1, 2)))
        for place in changed:
            given[place] = draw.choice(CHANGES)(given[place])
        if kernel.static_input and 1 not in changed:
            given[1] = None
        x, scale, logits, out = given
        if shortcut.accepts(x, scale, logits, out):
            accepted += 1
            as_passed = scale if drop_in or scale is None else scale.T
            checker.checked(TENSORS, out, x, as_passed, logits)
    assert 500 < accepted < 1500


@pytest.mark.parametrize("format", [each for each in formats.FORMATS if each.input_scale.rows])
@pytest.mark.parametrize(
    "names",
    [
        ("out", "x", "x_scale", "router_logits"),
        ("out", "x", "x_scale", None, "topk_ids", "topk_weights"),
        ("output", "hidden_states", "hidden_states_scale", "routing_logits"),
        ("output", "hidden_states", "hidden_states_scale", None, "topk_ids", "topk_ids[1]"),
    ],
)
def test_an_error_spells_the_argument_as_the_caller_does(format, names):
    drop_in, kernel = names[0] == "output", kernels.for_format(format)
    checker = BatchChecker(layer(format, drop_in, "softmax" if names[3] else "custom"), CPU)
    x, scale = torch.empty(3, HIDDEN, dtype=FP8), torch.empty(format.input_scale.grid(3, HIDDEN))
    if format.is_microscaled:
        scale = scale.to(FP8 if drop_in and kernel.takes_fp4 else torch.uint8)
    if format.input.element == "e2m1":
        x, scale = (x.view(torch.uint8)[:, ::2], scale) if drop_in else (x.to(BF16), None)
    scale = scale.T if drop_in and kernel.block_scaled else scale
    choice = None, torch.empty(3, 2, dtype=torch.int32), torch.empty(3, 2)
    routing = (torch.empty(3, EXPERTS),) if names[3] else choice
    given = torch.empty(3, HIDDEN, dtype=BF16), x, scale, *routing
    checker.checked(TENSORS, *given)
    for name, sound in zip(names, given, strict=True):
        for wrong in () if sound is None else (sound.double(), sound.new_empty(5, 5)):
            with pytest.raises(fc.InputError) as caught:
                checker.checked(TENSORS, *(wrong if each is sound else each for each in given))
            assert str(caught.value).startswith(f"{name} has ")
