"""What becomes of a layer's SwiGLU limit in SGLang's trtllm calls, and under the plug-in."""

from dataclasses import replace

from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import SwiGLU, SwiGLUStep
from fi_compat.spec.formats import MXFP4, PER_TENSOR_FP8

LEAST_CAP_AS_CLAMP = 4.0
"""From here on, a cap after SiLU is passed as a clamp before it, for which FlashInfer has kernels.

The two differ by at most `1 / (1 + exp(limit))` of a value, so by under 2%. Ling-3.0's cap is 4,
and Step's is 7.
"""


def is_lost(spec: LayerSpec) -> bool:
    """Does SGLang's own call leave the limit out?"""
    if spec.format == PER_TENSOR_FP8:
        return spec.has_activation_terms
    return spec.format == MXFP4 and spec.activation is SwiGLUStep


def as_called(spec: LayerSpec) -> LayerSpec:
    """The layer that the drop-in functions see under the plug-in, unless its cap is very low."""
    is_clamped = spec.activation is SwiGLUStep and spec.format != PER_TENSOR_FP8
    return replace(spec, activation=SwiGLU) if is_clamped else spec
