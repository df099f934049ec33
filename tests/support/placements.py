"""Checks of expert maps, ids of any width, chosen ids and overlapping output, for any backend."""

import torch

import fi_compat as fc
from tests.support import graphs, oracle, problems


def check_ranks_sum_to_the_whole(case, device, **options):
    """Three ranks hold a shuffled third each and a copy of expert 0, and then swap roles."""
    whole = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    bias = problems.bias_for(case.rule, case.experts, device)
    x = problems.activations(case.tokens, case.hidden, device)
    logits = problems.logits_for(case.rule, case.tokens, case.experts, bias, device)
    weights, ids, _ = oracle.route(case.rule, logits, bias)
    expected = oracle.experts(x, *whole.dense, ids, weights, 0, case.rule.on_input)

    def placement(seed, rank):
        others = 1 + torch.randperm(case.experts - 1, generator=problems.generator(seed))
        held = torch.cat([others.view(3, -1)[rank], torch.zeros(1, dtype=torch.long)])
        expert_map = torch.full((case.experts,), -1).scatter(0, held, torch.arange(len(held)))
        if rank != seed % 3:  # Only one of the copies serves.
            expert_map[0] = -1
        return whole.picked(held).weights(num_experts=case.experts), expert_map

    router, layers = problems.router_for(case.rule, bias), []
    for rank in range(3):
        mine, expert_map = placement(0, rank)
        layers.append(fc.prepare(mine, router, expert_map=expert_map, **options))
    for seed in (0, 1):
        for rank, layer in enumerate(layers):
            mine, expert_map = placement(seed, rank)
            layer.update(mine, expert_map=expert_map.tolist())
        for inputs in ({"router_logits": logits}, {"topk_ids": ids, "topk_weights": weights}):
            total = sum(fc.fp8_moe(x, layer, **inputs).float() for layer in layers)
            oracle.assert_right(total, expected)


def check_widths(case, device, **options):
    stored = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    layer = fc.prepare(stored.weights(), problems.router_for(case.rule), **options)
    x = problems.activations(case.tokens, case.hidden, device)
    quantized, x_scale, values = problems.quantized(x, case.format)
    for width in (0, 1, case.rule.top_k + 1, 3 * case.rule.top_k):
        shape, random = (case.tokens, width), problems.generator(width)
        ids = torch.randint(-1, case.experts + 1, shape, generator=random).to(device)
        weights = 0.2 + torch.rand(shape, generator=random).to(device)
        choice = {"topk_ids": ids, "topk_weights": weights}
        rest = *stored.dense, ids, weights, 0, case.rule.on_input
        oracle.assert_right(fc.fp8_moe(x, layer, **choice), oracle.experts(x, *rest))
        out = torch.empty_like(x, dtype=torch.float16)
        assert fc.fp8_moe(quantized, layer, x_scale=x_scale, out=out, **choice) is out
        oracle.assert_right(out, oracle.experts(values, *rest))


def check_chosen_ids(case, device, **options):
    layer, batch = graphs.layer_for(case, device, **options)
    inputs, expected = batch(case.tokens, 0)
    bias = problems.bias_for(case.rule, case.experts, device)
    ids = torch.full((case.tokens, case.rule.top_k), -5, dtype=torch.int16, device=device)
    oracle.assert_right(fc.fp8_moe(layer=layer, topk_ids_out=ids, **inputs), expected)
    wanted = oracle.route(case.rule, inputs["router_logits"], bias)[1]
    assert ids.sort().values.tolist() == wanted.sort().values.tolist()


def check_overlaps(case, device, **options):
    """The caller has made batches of this length run in chunks."""
    layer, batch = graphs.layer_for(case, device, **options)
    inputs, _ = batch(case.tokens, 0)
    (x, logits), tokens = inputs.values(), case.tokens
    apart = fc.fp8_moe(x, layer, router_logits=logits)
    for shift in (0, 1, tokens // 3):
        memory = torch.cat([x, x])
        out = memory[shift : shift + tokens]
        fc.fp8_moe(memory[:tokens], layer, router_logits=logits, out=out)
        assert torch.equal(out, apart), f"out is {shift} rows into x"

    out = torch.empty_like(x)
    within = out.view(torch.float32).view(-1)[: logits.numel()].view(logits.shape).copy_(logits)
    assert torch.equal(fc.fp8_moe(x, layer, router_logits=within, out=out), apart)
