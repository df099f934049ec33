"""The format of a checkpoint's experts, from the config that its quantiser wrote."""

import itertools
import re
from collections.abc import Sequence
from typing import NamedTuple

from fi_compat.models.section import Section
from fi_compat.spec import BLOCK, Format
from fi_compat.spec.formats import (
    BLOCK_FP8,
    MX_GROUP,
    MXFP8,
    NVFP4,
    NVFP4_GROUP,
    PER_CHANNEL_FP8,
    PER_TENSOR_FP8,
    Tile,
)


class Scheme(NamedTuple):
    format: Format
    static: bool = False
    """Calibrated activation scales come with the weights."""


_MODELOPT = {
    "fp8": Scheme(PER_TENSOR_FP8, static=True),
    "fp8_per_channel_per_token": Scheme(PER_CHANNEL_FP8),
    "fp8_pb_wo": Scheme(BLOCK_FP8),
    "fp8_block_scales": Scheme(BLOCK_FP8),
    "mxfp8": Scheme(MXFP8),
    "nvfp4": Scheme(NVFP4, static=True),
    "w4a16_nvfp4": Scheme(NVFP4),
}
# By type, bits, strategy and group size.
_COMPRESSED: dict[tuple[str, int, str, int], Format] = {
    ("float", 8, "tensor", 0): PER_TENSOR_FP8,
    ("float", 8, "channel", 0): PER_CHANNEL_FP8,
    ("float", 8, "block", 0): BLOCK_FP8,
    ("float", 8, "group", MX_GROUP): MXFP8,
    ("float", 4, "tensor_group", NVFP4_GROUP): NVFP4,
}
_PREFIXES = ("model", "model.language_model", "language_model.model", "thinker.model")
_PROJECTIONS = (
    *(
        f"{block}.experts{name}"
        for block in ("mlp", "feed_forward")
        for name in ("", ".0.gate_proj", ".0.up_proj", ".0.down_proj")
    ),
    *(f"block_sparse_moe.experts.0.w{number}" for number in (1, 2, 3)),
    "block_sparse_moe.input_linear",
)


def scheme_of(config: Section, layers: Sequence[int]) -> Scheme:
    """`config` is a `quantization_config`, or the whole of ModelOpt's hf_quant_config.json."""
    if "quantization" in config:
        return _modelopt(config.section("quantization"))
    method = config.word("quant_method", "modelopt" if "quant_algo" in config else None)
    if method.startswith("modelopt"):
        return _modelopt(config)
    if method in ("compressed-tensors", "compressed_tensors"):
        return _compressed_tensors(config, layers)
    if method == "mxfp8":
        return Scheme(MXFP8)
    if method == "fp8":
        return _native(config)
    raise config.refusal("quant_method", "expected fp8, mxfp8, compressed-tensors or modelopt")


def _native(config: Section) -> Scheme:
    config.absent_or("fmt", "e4m3", "float8_e4m3fn", because="only e4m3 is supported")
    for key in ("expert_dtype", "store_dtype"):
        config.absent_or(key, "fp8", because="of the FP4 formats, only NVFP4 is supported")
    config.absent_or("activation_scheme", "dynamic", "static", because="expected dynamic or static")
    block = config.items("weight_block_size")
    if not block:
        return Scheme(PER_TENSOR_FP8, config.word("activation_scheme", "dynamic") == "static")
    if block not in ([BLOCK, BLOCK], [1, MX_GROUP]):
        raise config.refusal("weight_block_size", "expected [128, 128], or [1, 32] for MXFP8")
    return Scheme(BLOCK_FP8 if block[0] == BLOCK else MXFP8)


def _modelopt(config: Section) -> Scheme:
    algorithm = config.word("quant_algo")
    if algorithm == "mixed_precision":
        modules = config.section("quantized_layers")
        routed = [name for name in modules.values if "experts" in name.split(".")]
        return _only(
            {_modelopt(modules.section(name)) for name in routed}, config, "quantized_layers"
        )
    if algorithm not in _MODELOPT:
        raise config.refusal("quant_algo", f"expected one of {', '.join(_MODELOPT).upper()}")
    return _MODELOPT[algorithm]


def _compressed_tensors(config: Section, layers: Sequence[int]) -> Scheme:
    config.absent_or("transform_config", {}, because="rotated weights are not supported")
    groups = config.section("config_groups")
    every = [groups.section(name) for name in groups.values]
    names = [
        f"{prefix}.layers.{layer}.{projection}"
        for prefix, layer, projection in itertools.product(_PREFIXES, layers or [0], _PROJECTIONS)
    ]
    # A target by name outranks one by class.
    chosen = (
        (every if len(every) == 1 else [])
        or [group for group in every if _targets(group, names)]
        or [group for group in every if "Linear" in group.items("targets")]
    )
    return _only({_group(group) for group in chosen}, config, "config_groups")


def _targets(group: Section, names: Sequence[str]) -> bool:
    patterns = [
        target[3:] if target.startswith("re:") else re.escape(target) + "$"
        for target in map(str, group.items("targets"))
    ]
    try:
        return any(any(map(re.compile(pattern).match, names)) for pattern in patterns)
    except re.error as error:
        raise group.error("targets", f"a pattern is not valid: {error}") from error


def _group(group: Section) -> Scheme:
    weights = group.section("weights")
    weights.absent_or("symmetric", True, because="zero points are not supported")
    kind = weights.word("type"), weights.integer("num_bits"), weights.word("strategy")
    size = weights.integer("group_size") if kind[2].endswith("group") else 0
    format = _COMPRESSED.get((*kind, size))
    if format is None:
        expected = "expected FP8 by tensor, channel or block, MXFP8 or NVFP4"
        raise group.refusal("weights", f"that is {kind[0]}{kind[1]} by {kind[2]}, {expected}")
    if format.weight_scale == Tile(BLOCK, BLOCK):
        blocks = [BLOCK, BLOCK], (BLOCK, BLOCK), f"{BLOCK}x{BLOCK}"
        weights.absent_or("block_structure", *blocks, because="expected [128, 128]")
    if "input_activations" not in group:
        return Scheme(format)
    # NVFP4 says "local": its groups are scaled dynamically, under a calibrated global scale.
    calibrated = group.section("input_activations").values.get("dynamic") is not True
    return Scheme(format, calibrated and format.calibrated)


def _only(schemes: set[Scheme], config: Section, key: str) -> Scheme:
    if len(schemes) != 1:
        found = ", ".join(sorted(scheme.format.name for scheme in schemes)) or "none"
        raise config.refusal(key, f"expected one format for all routed experts, and found {found}")
    return next(iter(schemes))
