"""One layer's sizes, format, routing and activation."""

from dataclasses import dataclass

from fi_compat.spec.activations import BIASES, Activation, SwiGLU, SwiGLUStep, halves, terms_of
from fi_compat.spec.formats import Format
from fi_compat.spec.layouts import CHECKPOINT, Layout
from fi_compat.spec.routing import Routing

LARGEST_SIZE = 2**20
"""Of any size in a config or a flag. It is far beyond any real model."""
MOST_LAYERS = MOST_RANKS = 4096


@dataclass(frozen=True)
class Hints:
    """`prepare`'s options on how kernels run. None leaves the choice to the backend."""

    enable_pdl: bool | None = None
    tune_max_num_tokens: int | None = None
    batch_invariant: bool = False
    positive_weights: bool = False
    """No pre-routed weight is negative, the caller promises. Old builds then take fewer calls."""

    @property
    def longest_batch(self) -> int:
        """That serving is expected to use. The default is FlashInfer's."""
        return self.tune_max_num_tokens or 8192


NO_HINTS = Hints()


@dataclass(frozen=True)
class LayerSpec:
    format: Format
    num_experts: int
    local_experts: int
    expert_offset: int
    hidden: int
    intermediate: int
    routing: Routing
    static_scales: bool = False
    """The checkpoint brings calibrated activation scales."""
    layout: Layout = CHECKPOINT
    """How the weights lie, before any backend has repacked them."""
    drop_in: bool = False
    """Each call brings the weights, with scales and terms in FlashInfer's units. They are the
    caller's, and are never repacked."""
    options: frozenset[str] = frozenset()
    """Arguments of a drop-in call that only FlashInfer's own function can honour."""
    mapped: bool = False
    """An expert map says where each expert is held, and `expert_offset` is 0."""
    activation: type[Activation] = SwiGLU
    hints: Hints = NO_HINTS
    terms: frozenset[str] = frozenset()
    """Which of alpha, beta, limit, gate_up_bias and down_bias the experts have."""
    split_limit: bool = False
    """It `wants_one_scale`, and the gate rows have another scale than the up rows."""
    float_input: bool = False
    """A drop-in call brings bf16 input, which its kernel does not quantise."""

    @property
    def first_rows(self) -> int:
        return halves(self.activation) * self.intermediate

    @property
    def has_activation_terms(self) -> bool:
        """An alpha, a beta or a limit."""
        return bool(self.terms.difference(BIASES))


def wants_one_scale(format: Format, activation: Activation) -> bool:
    """Can FlashInfer run these experts only if gate and up share their `matrix_scale`?

    Its NVFP4 and per-tensor kernels bound the unscaled sums of both with one number. The latter
    does so only in `SwiGLUStep`.
    """
    if format.weight_scale.is_whole:
        return isinstance(activation, SwiGLUStep)
    return format.global_scale and "limit" in terms_of(activation)


def parts(total: int, size: int) -> int:
    """How many pieces of `size` it takes to cover `total`."""
    return -(-total // size)


def round_up(value: int, multiple: int) -> int:
    return parts(value, multiple) * multiple
