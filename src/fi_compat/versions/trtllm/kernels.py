"""FlashInfer's kernel for each weight format: which builds have it, and what it is passed."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from fi_compat.features import Features
from fi_compat.spec import BLOCK, Format, LayerSpec, Layout, formats
from fi_compat.spec.activations import Activation, GeGLU, ReLU2, SwiGLU, SwiGLUStep
from fi_compat.spec.layouts import FLASHINFER_BLOCK, FLASHINFER_INTERLEAVED
from fi_compat.versions.assumptions import holds
from fi_compat.versions.trtllm import binaries

FP4_EXTRAS = ("gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm1_clamp_limit", "gemm2_bias")
"""Options that the FP4 functions give no default."""
TERMS = {
    "gate_up_bias": ("gemm1_bias", "first.raw_bias"),
    "alpha": ("gemm1_alpha", "first.alpha"),
    "beta": ("gemm1_beta", "first.raw_beta"),
    "limit": ("gemm1_clamp_limit", "first.raw_limit"),
    "down_bias": ("gemm2_bias", "second.raw_bias"),
}
"""Each term's argument, and where `ExpertTensors` holds it."""
ACTIVATION_TYPES = {SwiGLU: "Swiglu", SwiGLUStep: "SwigluStep", GeGLU: "Geglu", ReLU2: "Relu2"}
"""Each activation's member of FlashInfer's `ActivationType`."""
BY_EXPERT = frozenset(FP4_EXTRAS)
"""The options that hold something for each local expert, and do not depend on who routes."""
EMULATED = frozenset({"do_finalize", "routing_replay_out"})
"""The options that leave a layer's arithmetic alone. The drop-in has them on every backend."""
RESHAPING = frozenset(
    {"activation_type", "fp8_quantization_type", "num_fused_shared_experts", "valid_hidden_size"}
)
"""With these, weights have shapes or types that we do not know, and FlashInfer checks them."""

_COMMON = (
    *("routing_logits", "topk_ids", "routing_bias", "hidden_states", "gemm1_weights"),
    *("gemm2_weights", "num_experts", "top_k", "n_group", "topk_group", "intermediate_size"),
    *("local_expert_offset", "local_num_experts", "routed_scaling_factor", "routing_method_type"),
    "tile_tokens_dim",
)


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """There is one instance of each, so kernels compare by identity."""

    format: Format
    stem: str
    """Its functions' names, up to `_moe` or `_routed_moe`."""
    scales: Mapping[str, str]
    """Its arguments for the weights' scales, and where `ExpertTensors` holds each."""
    own: tuple[str, ...]
    """Its other arguments that we fill, beyond those that all kernels have."""
    layout: Layout = FLASHINFER_INTERLEAVED
    layout_multiples: tuple[int, int] = (32, 16)
    """What the hidden and intermediate sizes must divide by for weights to lie in that layout."""
    depth: Callable[[Features], int] = lambda features: BLOCK
    """The first GEMM reads its input in tiles of this depth, and cannot take part of one."""
    narrowest: Callable[[Features], int] = lambda features: _narrowest_fp8(features)
    """What the intermediate size must be a multiple of."""
    widest_tile: int = 128
    """The most rows in a GEMM's tile, on any build. Each tile size has binaries of its own."""
    widest_unpaired_tile: int = 8
    """Up to this size no published table has a kernel that runs in pairs of thread blocks."""
    members: Mapping[str, tuple[str, str]] = field(default_factory=dict)
    """Arguments that get an enum's member, on the builds that have them."""
    weights_the_input: bool = False
    """Its own routing can put a weight on the expert's input."""
    absence: Callable[[Features, LayerSpec], str | None] = lambda features, spec: None
    """Says why this build cannot run these weights, whoever routes."""
    activations: Mapping[type[Activation], str] = field(default_factory=dict)
    """Those beside SwiGLU that it has binaries for, and from which release."""
    terms: tuple[str, ...] = ()
    """Those that it applies, where its function has the argument."""
    terms_with: Mapping[type[Activation], tuple[str, ...]] = field(default_factory=dict)
    """Further terms, which it applies only in that activation."""
    takes_fp4: bool = False
    """It is behind the FP4 functions, which have a launcher of their own, and want every scale
    typed as FP8."""
    float_input: bool = False
    optional_scales: Mapping[str, str] = field(default_factory=dict)
    """As `scales`, for those that only a drop-in call may bring."""

    def function(self, pre_routed: bool) -> str:
        return f"{self.stem}_routed_moe" if pre_routed else f"{self.stem}_moe"

    @property
    def supplied(self) -> set[str]:
        """The parameters that we know how to fill."""
        return {*_COMMON, *self.scales, *self.optional_scales, *self.own}

    @property
    def static_input(self) -> bool:
        """Its input has no scale of its own, but is in units of the calibrated one."""
        return self.format.input_scale.is_whole

    @property
    def row_scaled(self) -> bool:
        """Its weights have scales in every row, and its input's scales lie token by token."""
        return self.format.weight_scale.rows == 1

    @property
    def block_scaled(self) -> bool:
        """Its input has a scale per 128 values, and those lie as [hidden / 128, tokens]."""
        return self.format.input_scale.columns == BLOCK

    def __repr__(self) -> str:
        return f"Kernel({self.format.name!r})"

    def __reduce__(self) -> tuple[object, ...]:
        return for_format, (self.format, self.float_input)


def _narrowest_fp8(features: Features) -> int:
    return BLOCK if holds(features, "per-tensor-weights-on-input") else 64


def _no_per_channel(features: Features, spec: LayerSpec) -> str | None:
    if holds(features, "per-channel-dynamic"):
        return None
    return (
        "this build has no per-channel kernel that scales the intermediate values token by "
        "token; FlashInfer 0.7.1 is the first"
    )


def _no_mxfp8(features: Features, spec: LayerSpec) -> str | None:
    if "MxFp8" in features.enums.get("Fp8QuantizationType", {}):
        return None
    return "this build has no MXFP8 kernel; FlashInfer 0.6.4 is the first"


def _uncalibrated(features: Features, spec: LayerSpec) -> str | None:
    if spec.static_scales:
        return None
    return (
        "the NVFP4 kernel needs calibrated activation scales; give Nvfp4Weights the "
        "checkpoint's input_scale and down_input_scale, or make them with "
        "Nvfp4Weights.quantize(..., sample=x)"
    )


_TILE_SCALES = {"gemm1_weights_scale": "first.scale", "gemm2_weights_scale": "second.scale"}
_OUTPUT_SCALES = {
    "output1_scale_scalar": "first.output_scale",
    "output1_scale_gate_scalar": "first.gate_output_scale",
    "output2_scale_scalar": "second.output_scale",
}
# The last published table of kernels, 0.6.13's, has no GeGLU for these. 0.7.8's source lists it.
_MX_ACTIVATIONS = {ReLU2: "0.6.5", GeGLU: "0.7.8"}
# No published table has it either. That release's source lists it, and has new binaries.
_STEP: dict[type[Activation], str] = {SwiGLUStep: "0.7.2.post1"}
_BLOCK_OWN = "hidden_states_scale", "use_shuffled_weight", "weight_layout"

BLOCK_FP8 = Kernel(
    formats.BLOCK_FP8,
    "trtllm_fp8_block_scale",
    _TILE_SCALES,
    _BLOCK_OWN,
    layout=FLASHINFER_BLOCK,
    layout_multiples=(BLOCK, BLOCK),
    terms=("alpha", "beta", "limit"),
)
PER_TENSOR_FP8 = Kernel(
    formats.PER_TENSOR_FP8,
    "trtllm_fp8_per_tensor_scale",
    {name.replace("_scale_", "_scales_"): place for name, place in _OUTPUT_SCALES.items()},
    ("use_routing_scales_on_input",),
    widest_tile=256,
    widest_unpaired_tile=32,
    weights_the_input=True,
    activations={ReLU2: "0.6.3", **_STEP},
    terms_with={SwiGLUStep: ("limit",)},
)
PER_CHANNEL_FP8 = Kernel(
    formats.PER_CHANNEL_FP8,
    "trtllm_fp8_per_channel_scale",
    {
        "gemm1_per_channel_weight_scale": "first.scale",
        "gemm2_per_channel_weight_scale": "second.scale",
        **_OUTPUT_SCALES,
    },
    ("hidden_states_scale", "use_routing_scales_on_input"),
    absence=_no_per_channel,
    activations={ReLU2: "0.7.1"},
)
MXFP8 = Kernel(
    formats.MXFP8,
    "trtllm_fp8_block_scale",
    _TILE_SCALES,
    (*_BLOCK_OWN, "fp8_quantization_type"),
    layout_multiples=(BLOCK, BLOCK),
    depth=lambda features: 256,
    widest_tile=256,
    members={"fp8_quantization_type": ("Fp8QuantizationType", "MxFp8")},
    absence=_no_mxfp8,
    activations={**_MX_ACTIVATIONS, **_STEP},
    terms=tuple(TERMS),
)
NVFP4 = Kernel(
    formats.NVFP4,
    "trtllm_fp4_block_scale",
    _TILE_SCALES | _OUTPUT_SCALES,
    ("hidden_states_scale", *FP4_EXTRAS),
    layout_multiples=(BLOCK, 64),
    depth=lambda features: 512 if binaries.have_only_fp4_tiles_of_512(features) else 256,
    widest_tile=256,
    narrowest=lambda features: 64,
    members={"hidden_states_scale_layout": ("SfLayout", "layout_linear")},
    absence=_uncalibrated,
    activations={GeGLU: "0.4.1", ReLU2: "0.6.3", **_STEP},
    terms=tuple(TERMS),
    takes_fp4=True,
)
MXFP4 = Kernel(
    formats.MXFP4,
    NVFP4.stem,
    _TILE_SCALES,
    NVFP4.own,
    optional_scales=_OUTPUT_SCALES,
    layout_multiples=(BLOCK, BLOCK),
    depth=lambda features: 256,
    narrowest=lambda features: BLOCK,
    widest_tile=256,
    members=NVFP4.members,
    activations=_MX_ACTIVATIONS,
    terms=tuple(TERMS),
    takes_fp4=True,
)
MXFP4_BF16 = replace(MXFP4, members={}, activations={}, widest_tile=128, float_input=True)
KERNELS = {
    each.format: each for each in (BLOCK_FP8, PER_TENSOR_FP8, PER_CHANNEL_FP8, MXFP8, NVFP4, MXFP4)
}


def for_format(format: Format, float_input: bool = False) -> Kernel:
    return MXFP4_BF16 if float_input and format.is_microscaled else KERNELS[format]


def for_layer(spec: LayerSpec) -> Kernel:
    """The block kernel runs per-tensor weights that come with no calibrated scale."""
    kernel = for_format(spec.format, spec.float_input)
    return BLOCK_FP8 if kernel.static_input and not spec.static_scales else kernel


def has_known_output(spec: LayerSpec) -> bool:
    """Another activation changes the weights' shapes alone."""
    return RESHAPING.isdisjoint(spec.options - {"activation_type"})


def absences(features: Features, spec: LayerSpec) -> Iterator[str]:
    if reason := KERNELS[spec.format].absence(features, spec):
        yield reason


def takes_choices(features: Features, kernel: Kernel) -> bool:
    """Is there a pre-routed function to rely on?

    FP4 always had one. Until block FP8 got its own, in 0.6.3, some of the routing kernels behind
    it could not read packed choices.
    """
    return all(each.function(True) in features.parameters for each in (kernel, BLOCK_FP8))


def returns_index_by_token(features: Features) -> bool:
    """Up to 0.5.2, the index of an unfinalized FP4 result is [tokens, top_k] and not flat."""
    return features.markers.get("per-tensor-weights-on-input") is True
