"""Times the triton backend's block FP8 tiles beside their neighbours, for common/configs.py.

python -m benchmarks.tune [--shapes NAME...] [--tokens N...]

A change that wins here goes into the rules only if it has a reason that holds for other shapes.
"""

import argparse
import multiprocessing

import torch

from benchmarks import workload
from fi_compat.backends.triton.runner import TritonRunner
from fi_compat.kernels.common import configs
from fi_compat.kernels.common.configs import FewTokens, Hopper, Strips
from fi_compat.spec import LayerSpec, Routing, gpus
from fi_compat.spec.formats import BLOCK_FP8
from fi_compat.tensors import Batch, as_stored
from tests.kernels.without_gpu import compiling_for

STRIPS = [Strips(width, 32 * warps, warps) for width in (2, 4, 8) for warps in (1, 2, 4, 8)]


def neighbours(tiles):
    if isinstance(tiles, Strips):
        return STRIPS
    return [tiles._replace(stages=stages) for stages in (2, 3, 4, 5)]


def candidates(steps, tokens):
    """The usual one first. Then those of the steps around it, and it with one GEMM changed."""
    usual = configs.for_tokens(steps, tokens)
    around = [configs.for_tokens(steps, other) for other in (max(1, tokens // 4), 4 * tokens)]
    if isinstance(usual, Hopper):
        return dict.fromkeys([usual, *around, usual._replace(sorts_input=not usual.sorts_input)])
    firsts = [usual._replace(gate_up=each) for each in neighbours(usual.gate_up)]
    seconds = [usual._replace(down=each) for each in neighbours(usual.down)]
    if isinstance(usual, FewTokens):
        firsts.append(usual._replace(tokens_first=not usual.tokens_first))
    return dict.fromkeys([usual, *around, *firsts, *seconds])


def layers(shape, gpu):
    """Return a function that gives, for a number of tokens, each candidate's layer."""
    experts, local, top_k, hidden, inner = shape[:5]
    spec = LayerSpec(BLOCK_FP8, experts, local, 0, hidden, inner, Routing("softmax", top_k, True))
    runner = TritonRunner(spec, gpu)
    steps = configs.steps(spec, gpu.capability, configs.suits_hopper_kernel(spec, gpu.capability))
    tensors = as_stored(workload.random_weights(shape), None)

    def layer(config):
        return lambda x, logits: runner.run(
            tensors, Batch(x, None, logits), torch.empty_like(x), config
        )

    return lambda tokens: {config: layer(config) for config in candidates(steps, tokens)}


def precompile(shape, tokens, gpu):
    """Fill Triton's disk cache, on a core of its own."""
    torch.set_num_threads(1)
    with compiling_for(10 * gpu.capability[0] + gpu.capability[1]):
        for layer in layers(shape, gpu)(tokens).values():
            layer(*workload.random_batches(shape, 1)[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=workload.SHAPES, default=workload.SHAPES)
    parser.add_argument("--tokens", type=int, nargs="+", default=workload.TOKENS)
    options = parser.parse_args()
    shapes = {name: workload.SHAPES[name] for name in options.shapes}
    with multiprocessing.get_context("fork").Pool() as pool:  # Forked before CUDA starts.
        gpu = gpus.current()
        pool.starmap(precompile, [(s, n, gpu) for n in options.tokens for s in shapes.values()])

    torch.set_default_device("cuda")
    for name, shape in shapes.items():
        layers_for = layers(shape, gpu)
        for tokens in options.tokens:
            batches = workload.random_batches(shape, tokens)
            times = workload.graphed_microseconds(layers_for(tokens), batches)
            usual, best = next(iter(times)), min(times, key=times.get)
            print(f"{name}, {tokens}: {times[usual]:.1f} us, and {times[best]:.1f} with {best}")


if __name__ == "__main__":
    main()
