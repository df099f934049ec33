"""Seeded batches that nobody has tidied: raw logits, popular experts and a bias that drifts.

Nothing is kept away from a tie or from a defect. Only a row whose last place is exactly tied, in
the fp32 arithmetic by which the models route, has no one right answer and is not judged.
"""

import collections
import dataclasses
import random

import torch

import fi_compat as fc
from fi_compat.fused_moe import cache
from tests.support import cases, oracle, problems
from tests.support.flashinfer_calls import call_for

MODELS = [cases.QWEN3, cases.NEXT, cases.DEEPSEEK, cases.LLAMA4.but(experts=128, inner=256)]
OTHERS = [cases.CODER, cases.KIMI, cases.LITE.but(format="block"), cases.LLAMA4.but(format="block")]
_LONGEST = 8192


def logits(case, tokens, draw, number):
    """Batches take the types in turn, and so they do a late topic, none, and any."""
    generator = problems.generator(draw.getrandbits(32))
    spread, shift = draw.choice([0.1, 0.5, 1, 3]), draw.uniform(-18, 4)
    if number == 0:  # So that even the shortest run has near ties.
        spread, shift = 0.1, -9
    if case.rule.on_input and case.format == "static":
        # A far smaller weight leaves nothing under the static scales, in the model itself too.
        spread, shift = max(spread, 1), draw.uniform(-1, 2)
    popularity = draw.choice([0, 0.5, 1]) * torch.randn(case.experts, generator=generator)
    quarter = case.experts // 4
    if topic := (3 * quarter, None, draw.randrange(3 * quarter))[number // 2 % 3]:
        popularity[topic : topic + quarter] += draw.uniform(1.5, 3)
    values = shift + spread * (torch.randn(tokens, case.experts, generator=generator) + popularity)
    return values.bfloat16() if number % 2 else values


def _drifted(bias, draw):
    """As load balancing moves it: each expert a little, and all of them together."""
    step = 0.02 * torch.randn(len(bias), generator=problems.generator(draw.getrandbits(32)))
    return bias + step.to(bias) + (draw.uniform(-2, 12) - bias.mean()) * (draw.random() < 0.3)


def _experts(case, device):
    stored = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    if case.format != "static":
        return stored
    # Their intermediate values reach 32. Scales that stop short of that would clip them.
    calibrated = stored.static | {"down_input_scale": stored.static["down_input_scale"] / 8}
    return dataclasses.replace(stored, static=calibrated)


def judge(case, tokens, device="cpu", seed=0, **options):
    """Judge at least `tokens` rows through `prepare` and the drop-in.

    Returns counts of rows, the worst row's error, and the backends that ran.
    """
    draw, stored = random.Random(seed), _experts(case, device)
    bias = torch.zeros(case.experts, device=device) if case.rule.biased else None
    layer = fc.prepare(stored.weights(), problems.router_for(case.rule, bias), **options)
    has_drop_in = case.format == "static" or not case.rule.on_input
    call = call_for(case, device, "shuffled", bias=bias, stored=stored)
    counts, worst, number = collections.Counter(), 0.0, 0
    while counts["judged"] < tokens or number < 2:
        size = round(min(tokens / 2, _LONGEST) ** (draw.random() if tokens > _LONGEST else 1))
        scores = logits(case, size, draw, number).to(device)
        x = problems.activations(size, case.hidden, device, draw.getrandbits(32))
        if bias is not None:
            bias.copy_(_drifted(bias, draw))
            layer.update(router=problems.router_for(case.rule, bias))
        weights, ids, margin = oracle.route(case.rule, scores, bias, torch.float32)
        results = {"prepare": (fc.fp8_moe(x, layer, router_logits=scores), x)}
        if has_drop_in:
            quantized, scale, values = problems.quantized(x, case.format)
            given = {"routing_logits": scores, "hidden_states": quantized}
            given |= {"hidden_states_scale": scale.T.contiguous()} if scale.ndim else {}
            results["drop-in"] = call.through_drop_in(**given), values
        for name, (got, values) in results.items():
            right = oracle.experts(values, *stored.dense, ids, weights, 0, case.rule.on_input)
            errors = oracle.row_errors(got, right)[margin > 0]
            counts[f"wrong through {name}"] += int((errors > oracle.ROW_TOLERANCE).sum())
            worst = max(worst, *errors.tolist(), 0.0)
        counts.update(judged=int((margin > 0).sum()), tied=int((margin == 0).sum()))
        number += 1
    executors = cache.executors_of(call.arguments["gemm1_weights"])
    return counts, worst, {layer.plan.backend, *(each.choice.backend for each in executors)}


def wrong_rows(counts):
    return counts["wrong through prepare"] + counts["wrong through drop-in"]
