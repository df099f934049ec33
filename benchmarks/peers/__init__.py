"""Other block FP8 kernels for Hopper, each made into a layer that goes from logits to output.

Each peer's module has a class `Layer(shape, weights)`. Its `variants(tokens)` gives functions
`(x, logits) -> output` by name, and the fastest of them counts. The GEMMs and their tiles are the
peer's. Routing is vLLM's kernel for all of them, and the rest is ours, in glue.py.
"""

import importlib

from benchmarks.peers import wheels

NAMES = "vllm_triton", "deepgemm", "humming"


def layer(name, shape, weights):
    wheels.load()
    return importlib.import_module(f"benchmarks.peers.{name}_layer").Layer(shape, weights)


def layers_for(shape):
    """By name, what makes each peer for this shape. Other formats take whole layers of vLLM."""
    if shape.format == "block":
        return {name: lambda *given, name=name: layer(name, *given) for name in NAMES}
    whole = importlib.import_module("benchmarks.peers.vllm_layers")
    other = {"marlin": whole.Marlin} if "fp4" in shape.format else {"vllm_triton": whole.Triton}
    return other | {"humming": whole.Humming}
