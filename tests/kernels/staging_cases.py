"""Every kind of hand-over, to hold the fused staging kernels to their PyTorch definition."""

import torch

from fi_compat import routers
from fi_compat.spec import LayerSpec, formats
from fi_compat.tensors import Batch, as_stored
from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.remedies import Remedy
from tests.support import microscales, oracle, problems
from tests.support.cases import Case, odd_ids
from tests.support.oracle import Rule

_CASE = Case("staging", Rule("Renormalize", 5), 24, tokens=5, share=(4, 16))
_LLAMA4 = Case("llama4", Rule("Llama4", 1), 16, tokens=3)
_NEXT = Case("late", Rule("Renormalize", 10), 512, tokens=6, hidden=128, twists="late")
_QUIET = (Remedy.CLEAR_ZEROS,)


def _setup(kind, columns, top_k, rows=1, size=16, kernel="block", **rest):
    kernel = kernels.for_format(formats.named(kernel))
    return CallSetup(kind, kernel, "", columns, top_k, top_k, rows, size, 16 // size, **rest)


def _all_local(kind, experts, columns, top_k, choices, logits="bf16"):
    sizes = columns, top_k, choices, 1, experts
    return CallSetup(kind, kernels.BLOCK_FP8, "", *sizes, logits=logits, all_local=True)


STAGING_CASES = [
    (_all_local("topk-logits", 512, 512, 10, 10), _NEXT),
    (_all_local("topk-logits", 24, 28, 7, 5), _CASE.but(share=None)),
    (
        _all_local("sigmoid-logits", 24, 24, 5, 5, "fp32"),
        _CASE.but("underflow", rule=Rule("Sigmoid", 5), share=None),
    ),
    (_setup("native", 24, 5, logits="bf16-in-fp32", remedies=_QUIET), _CASE),
    (_setup("native", 24, 5, logits="bf16"), _CASE.but("quantized")),
    (_setup("native", 24, 5, kernel="per-tensor"), _CASE.but(format="static")),
    (_setup("packed", 24, 5, offset=4), _CASE.but("pre-routed quantized")),
    (_setup("packed", 8, 3, rows=3, size=8), _CASE.but(rule=Rule("TopK", 8))),
    (_setup("topk-logits", 12, 3, rows=2, size=8, logits="bf16-in-fp32"), _CASE.but("pre-routed")),
    (_setup("sigmoid-logits", 12, 3, rows=2, size=8, logits="fp32", remedies=_QUIET), _CASE),
    (_setup("packed", 24, 5), _CASE.but("mapped", share=(0, 16))),
    (_setup("packed", 24, 5), _CASE.but("mapped pre-routed", share=(0, 16))),
    (_setup("sigmoid-logits", 12, 5, size=4, logits="fp32"), _CASE.but("mapped", share=(0, 16))),
    (_setup("packed", 16, 1, remedies=_QUIET), _LLAMA4.but("quantized")),
    (
        _setup("topk-logits", 20, 1, kernel="per-tensor", logits="bf16"),
        _LLAMA4.but(format="static"),
    ),
    (_setup("packed", 16, 1, kernel="mxfp8"), _LLAMA4.but(format="mxfp8")),
    (
        _setup("native", 24, 5, kernel="per-channel", padded_hidden=2176),
        _CASE.but(format="per-channel", hidden=2064, inner=16, tokens=3),
    ),
    (
        _setup("packed", 24, 3, rows=2, kernel="mxfp8", padded_hidden=256),
        _CASE.but("quantized", format="mxfp8", hidden=160),
    ),
    (
        _setup("topk-logits", 12, 3, 2, 8, "nvfp4", logits="bf16", padded_hidden=512),
        _CASE.but(format="nvfp4", hidden=352),
    ),
]


def staging_input(case, device):
    offset, local = case.share or (0, case.experts)
    routing, _ = routers.describe(problems.router_for(case.rule))
    format = "per-tensor" if case.format == "static" else case.format
    spec = LayerSpec(
        formats.named(format), case.experts, local, offset, case.hidden, case.inner, routing
    )
    stored = problems.experts(local, case.hidden, case.inner, case.format, device)
    x = problems.activations(case.tokens, case.hidden, device)
    x[1] = 0
    batch = Batch(x, None, problems.logits_for(case.rule, case.tokens, case.experts, None, device))
    if "late" in case.twists:  # From none to all of a token's choices.
        batch.logits[:, 384:] -= 20
        for token, late in enumerate((0, 3, 8, 9, 10, 12)):
            batch.logits[token, 500 - late : 500] = 1 + torch.arange(late, device=device) / 8
    if "underflow" in case.twists:
        batch.logits[0] -= 200
    if "quantized" in case.twists:
        values, scale, _ = problems.quantized(x, case.format)
        batch = batch._replace(x=values, x_scale=scale.T)
    if "pre-routed" in case.twists:
        weights, ids, _ = oracle.route(case.rule, batch.logits)
        batch = Batch(*batch[:2], None, *odd_ids(ids, weights, case.experts))
    expert_map = None
    if "mapped" in case.twists:  # Some experts are elsewhere, and some share a place.
        expert_map = (torch.arange(case.experts, device=device) * 5 % 7 - 1).int()
    return spec, as_stored(stored.weights(), None, expert_map), batch


def _readable(setup, table):
    if setup.kind == "packed":
        ids, weights = table >> 16, table.to(torch.int16).view(torch.bfloat16)
        return torch.stack([ids * 1000.0, torch.where(ids >= 0, weights, 0).float()])
    if setup.logits == "bf16-in-fp32":
        return table.view(torch.bfloat16).flatten()[: table.numel()]
    return table


def assert_same_staging(fused, plain, setup, case, device):
    spec, tensors, batch = staging_input(case, device)
    got, expected = (module.stage(setup, spec, tensors, batch) for module in (fused, plain))
    # A value on the edge between two numbers may round either way.
    if setup.kernel.format.name in problems.MICROSCALED:
        ours, theirs = (microscales.decoded(*each[:2]) for each in (got, expected))
        assert (ours != theirs).float().mean() < 0.01
        assert max(oracle.relative_errors(ours, theirs)) < 0.02
    else:
        torch.testing.assert_close(got.x.float(), expected.x.float(), rtol=0.13, atol=2**-9)
        assert (got.x.float() != expected.x.float()).float().mean() < 0.01
        torch.testing.assert_close(got.x_scale, expected.x_scale, rtol=1e-5, atol=0)
    assert got.x_scale is None or got.x_scale.is_contiguous()
    torch.testing.assert_close(got.factors, expected.factors)
    assert (got.left_out is None) == (expected.left_out is None) == ("late" not in case.twists)
    if got.left_out is not None:
        assert set(expected.left_out.count_nonzero(1).tolist()) == {0, 1, 2}
        assert (got.left_out - expected.left_out).abs().max() <= 1  # A weight's last digit.
    assert (got.quiet is None) == (expected.quiet is None)
    assert got.quiet is None or got.quiet.bool().tolist() == expected.quiet.tolist()
    for ours, theirs in zip(got.tables, expected.tables, strict=True):
        assert (ours.dtype, ours.shape, ours.is_contiguous()) == (theirs.dtype, theirs.shape, True)
        ours, theirs = _readable(setup, ours), _readable(setup, theirs)
        if setup.kind == "packed":
            assert torch.equal(ours[0], theirs[0])
        torch.testing.assert_close(ours, theirs, rtol=2**-7, atol=1e-5)

    width = setup.padded_hidden or case.hidden
    partials = [problems.activations(len(got.x), width, device, n) for n in range(setup.calls)]
    partials[0][setup.rows] = torch.nan
    sums = torch.empty(2, case.tokens, case.hidden, dtype=torch.float16, device=device)
    fused.combine(partials, got, sums[0])
    plain.combine(partials, expected, sums[1])
    torch.testing.assert_close(sums[0], sums[1], rtol=2e-3, atol=1e-4, equal_nan=True)
