"""Checks of CUDA graphs, torch.compile, threads and streams, for any GPU backend."""

from concurrent.futures import ThreadPoolExecutor

import torch

import fi_compat as fc
from tests.support import oracle, problems


def layer_for(case, device, change=None, **options):
    stored = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    stored = stored.changed(change) if change else stored
    bias = problems.bias_for(case.rule, case.experts, device)
    layer = fc.prepare(stored.weights(), problems.router_for(case.rule, bias), **options)

    def batch(tokens, seed):
        """Return keyword arguments and the right output."""
        x = problems.activations(tokens, case.hidden, device, seed)
        logits = problems.logits_for(case.rule, tokens, case.experts, bias, device, seed)
        weights, ids, _ = oracle.route(case.rule, logits, bias)
        rounding = None if layer.plan.backend == "reference" else stored.rounding
        expected = oracle.experts(x, *stored.dense, ids, weights, 0, case.rule.on_input, rounding)
        if "pre-routed" in case.twists:
            return {"x": x, "topk_ids": ids.contiguous(), "topk_weights": weights}, expected
        logits = logits.bfloat16() if "bf16-logits" in case.twists else logits
        return {"x": x, "router_logits": logits}, expected

    return layer, batch


def check_replay(case, **options):
    layer, batch = layer_for(case, "cuda", **options)
    inputs, _ = batch(case.tokens, 0)
    fc.fp8_moe(layer=layer, **inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):  # Capture also fails on any host sync.
        out = fc.fp8_moe(layer=layer, **inputs)
    for seed in (1, 2):
        fresh, expected = batch(case.tokens, seed)
        for name, tensor in inputs.items():
            tensor.copy_(fresh[name])
        graph.replay()
        oracle.assert_right(out, expected)


def _rescale(gate_up, scale, *rest):
    if scale.itemsize == 1:
        scale.view(torch.uint8).add_(1)
    else:
        scale.mul_(1.5)


def check_one_compilation(case, device, compiler, **options):
    from torch._dynamo.testing import CompileCounterWithBackend  # It takes seconds to import.

    torch._dynamo.reset()
    counter = CompileCounterWithBackend(compiler)

    @torch.compile(fullgraph=True, dynamic=True, backend=counter)
    def model(layer, inputs):
        return fc.fp8_moe(layer=layer, **inputs) * 2

    for change in (None, _rescale):
        layer, batch = layer_for(case, device, change, **options)
        for tokens in (7, 3, 40):
            inputs, expected = batch(tokens, tokens)
            oracle.assert_right(model(layer, inputs), expected * 2)
    assert counter.frame_count == 1


def check_threads_and_streams(case, **options):
    layer, batch = layer_for(case, "cuda", **options)
    work = [batch(tokens, tokens) for tokens in (1, 7, 40, 300)]
    alone = [fc.fp8_moe(layer=layer, **inputs) for inputs, _ in work]
    torch.cuda.synchronize()

    def repeat(inputs):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            results = [fc.fp8_moe(layer=layer, **inputs) for _ in range(25)]
        stream.synchronize()
        return results

    with ThreadPoolExecutor(len(work)) as pool:
        together = list(pool.map(repeat, [inputs for inputs, _ in work]))
    for results, first, (_, expected) in zip(together, alone, work, strict=True):
        oracle.assert_right(first, expected)
        assert all(torch.equal(result, first) for result in results)


def launches(run):
    """Name the GPU kernels and copies that `run` launches."""
    run()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        run()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type.name == "CUDA"]
