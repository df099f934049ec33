"""The models that the command line knows by name, as their FP8 checkpoints ship."""

from fi_compat.errors import unknown_name
from fi_compat.spec import Format, LayerSpec, Routing
from fi_compat.spec.formats import BLOCK_FP8, PER_TENSOR_FP8


def _model(
    experts: int, hidden: int, intermediate: int, routing: Routing, format: Format = BLOCK_FP8
) -> LayerSpec:
    static = format.calibrated
    return LayerSpec(format, experts, experts, 0, hidden, intermediate, routing, static)


_QWEN3 = Routing("softmax", 8, renormalize=True)
_LLAMA4 = Routing("sigmoid", 1, weight_on_input=True)

MODELS = {
    "qwen3-30b-a3b": _model(128, 2048, 768, _QWEN3),
    "qwen3-235b-a22b": _model(128, 4096, 1536, _QWEN3),
    "qwen3-coder-480b": _model(160, 6144, 2560, _QWEN3),
    "qwen3-next-80b": _model(512, 2048, 512, Routing("softmax", 10, renormalize=True)),
    "qwen3-vl-235b": _model(128, 4096, 1536, _QWEN3),
    "qwen3-omni-30b": _model(128, 2048, 768, _QWEN3),
    "deepseek-v3": _model(256, 7168, 2048, Routing("sigmoid", 8, True, 2.5, 8, 4, "scores")),
    "deepseek-v2-lite": _model(64, 2048, 1408, Routing("softmax", 6), PER_TENSOR_FP8),
    "kimi-k2": _model(384, 7168, 2048, Routing("sigmoid", 8, True, 2.827, bias="scores")),
    "llama4-scout": _model(16, 5120, 8192, _LLAMA4, PER_TENSOR_FP8),
    "llama4-maverick": _model(128, 5120, 8192, _LLAMA4, PER_TENSOR_FP8),
}


def named(name: str) -> LayerSpec:
    if name.lower() not in MODELS:
        raise unknown_name("model", name, MODELS)
    return MODELS[name.lower()]
