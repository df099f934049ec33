"""Sends a layer every size and type of batch, and lists the kernels that are then compiled."""

import contextlib
import itertools
from unittest import mock

import torch

import fi_compat as fc
from fi_compat import checks
from tests.support import problems

TOKENS = 1, 2, 3, 9, 16, 33, 70, 130, 321, 1100


@contextlib.contextmanager
def compilations():
    """Those that Triton finds on disk count too, since on a fresh machine it would not."""
    from triton import knobs

    from fi_compat.kernels.sm90 import driver

    names, compile_file = [], driver.compile_file

    def note(fn, **details):
        names.append(fn.name)

    def note_cuda(source, options):
        names.append(source.name)
        return compile_file(source, options)

    with (
        mock.patch.object(knobs.runtime, "jit_post_compile_hook", note),
        mock.patch.object(driver, "compile_file", note_cuda),
    ):
        yield names


def _routings(case, tokens, device):
    logits = torch.randn(tokens, case.experts + 1, device=device)
    for dtype in checks.FLOATS:
        yield {"router_logits": logits[:, 1:].to(dtype).contiguous()}
    yield {"router_logits": logits[:, 1:]}  # Neither aligned nor contiguous.
    weights, ids = logits[:, 1:].topk(case.rule.top_k)
    yield {"topk_ids": ids, "topk_weights": weights.bfloat16()}
    yield {"topk_ids": ids.int(), "topk_weights": weights}
    yield {"router_logits": logits[:, 1:], "topk_ids_out": ids.int()}


def _inputs(case, tokens, device):
    x = problems.activations(tokens, case.hidden, device, 0)
    yield {"x": x}
    yield {"x": x.half()}
    if case.format != "nvfp4":
        values, scale, _ = problems.quantized(x, case.format, 1.5)
        yield {"x": values, "x_scale": scale}
        yield {"x": values, "x_scale": scale, "out": x.half()}


def compiled_while_serving(layer, case, device):
    with compilations() as names:
        for tokens in TOKENS:
            kinds = _inputs(case, tokens, device), _routings(case, tokens, device)
            for given, routing in itertools.product(*kinds):
                fc.fp8_moe(layer=layer, **given, **routing)
    return names
