"""Which activations and terms one of a build's kernels computes."""

from collections.abc import Iterator

from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import BIASES, SwiGLU
from fi_compat.versions.assumptions import holds
from fi_compat.versions.trtllm import binaries
from fi_compat.versions.trtllm.kernels import TERMS, Kernel


def lacks(features: Features, spec: LayerSpec, kernel: Kernel) -> Iterator[str]:
    """Whichever of its functions is called."""
    name, subject = spec.activation.__name__, f"{kernel.format.title} kernel"
    if spec.activation is not SwiGLU:
        first = kernel.activations.get(spec.activation)
        if first is None:
            yield f"FlashInfer's {subject} has no {name}{' for bf16 input' * kernel.float_input}"
            return
        if binaries.are_from(features, "0", first):
            yield f"this build's {subject} has no {name}; FlashInfer {first} is the first"
    if absent := sorted(
        spec.terms.difference(kernel.terms, kernel.terms_with.get(spec.activation, ()))
    ):
        yield f"FlashInfer's {subject} applies no {' or '.join(absent)}"
    elif kernel.block_scaled and spec.terms and not holds(features, "block-swiglu-terms"):
        yield (
            f"this build's {subject} has only plain SwiGLU, with no "
            f"{' or '.join(sorted(arguments(spec)))}; FlashInfer 0.6.18 has more"
        )
    if spec.split_limit:
        yield (
            "FlashInfer's limit needs one global scale for gate and up; quantise them together, "
            f"and give {spec.format.matrix_scale} as [experts]"
        )


def arguments(spec: LayerSpec) -> Iterator[str]:
    """What the function must take, for this layer."""
    if spec.activation is not SwiGLU:
        yield "activation_type"
    yield from (TERMS[term][0] for term in spec.terms)


def has_bias(spec: LayerSpec) -> bool:
    return not spec.terms.isdisjoint(BIASES)
