"""The format of each layer's experts, from the config that the checkpoint's quantiser wrote."""

import fnmatch
import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fi_compat.models import files
from fi_compat.models.section import Section
from fi_compat.spec import BLOCK, Format
from fi_compat.spec.formats import (
    BLOCK_FP8,
    MX_GROUP,
    MXFP4,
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


class Place(NamedTuple):
    """Of a layer. None stands for any."""

    number: int | None
    mtp: bool = False
    """It is in a stack of its own, for multi-token prediction."""

    @classmethod
    def of(cls, name: str) -> "Place":
        """From the name of a module or a tensor within the layer."""
        path = name.partition("experts")[0]
        number = re.search(r"(?:^|\.)(\d{1,9})\.", path)
        return cls(int(number[1]) if number else None, bool(re.search(r"(^|\.)mtp", path)))


_MODELOPT = {
    "fp8": Scheme(PER_TENSOR_FP8, static=True),
    "fp8_per_channel_per_token": Scheme(PER_CHANNEL_FP8),
    "fp8_pb_wo": Scheme(BLOCK_FP8),
    "fp8_block_scales": Scheme(BLOCK_FP8),
    "mxfp8": Scheme(MXFP8),
    "mxfp4": Scheme(MXFP4),
    "w4a8_mxfp4_fp8": Scheme(MXFP4),
    "w4a8_mxfp4_mxfp8": Scheme(MXFP4),
    "w4a16_mxfp4": Scheme(MXFP4),
    "nvfp4": Scheme(NVFP4, static=True),
    "w4a16_nvfp4": Scheme(NVFP4),
}
# By type, bits, strategy and group size.
_COMPRESSED: dict[tuple[str, int, str, int], Format] = {
    ("float", 8, "tensor", 0): PER_TENSOR_FP8,
    ("float", 8, "channel", 0): PER_CHANNEL_FP8,
    ("float", 8, "block", 0): BLOCK_FP8,
    ("float", 8, "group", MX_GROUP): MXFP8,
    ("float", 4, "group", MX_GROUP): MXFP4,
    ("float", 4, "tensor_group", NVFP4_GROUP): NVFP4,
}
_STACKS = ("model", "model.language_model", "language_model.model", "thinker.model", "backbone")
_BLOCKS = ("mlp.", "feed_forward.", "block_sparse_moe.", "mixer.", "")
_MATRICES = ("gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_MODULES = ("experts", *(f"experts.0.{name}" for name in _MATRICES), "input_linear")


@dataclass(frozen=True)
class Quantization:
    """Reads nothing until a layer is asked about, so that one that we refuse blocks no other."""

    config: Section | None
    """A `quantization_config`, or its counterpart in ModelOpt's hf_quant_config.json."""
    model: Section

    @classmethod
    def of(cls, sections: list[Section], folder: files.Folder | None) -> "Quantization":
        for each, key in itertools.product(sections, ("quantization_config", "compression_config")):
            if each.values.get(key):
                return cls(_unwrapped(each.section(key)), sections[-1])
        path = folder.find("hf_quant_config.json") if folder else None
        config = _unwrapped(Section(files.read_json(path), str(path))) if path else None
        return cls(config, sections[-1])

    def schemes(self, layers: Sequence[int]) -> tuple[Scheme, ...]:
        """Those of the main stack's `layers`, the commonest first."""
        numbers: Sequence[int | None] = layers or [None]
        found = Counter(self.scheme(Place(number)) for number in numbers)
        return tuple(scheme for scheme, _ in found.most_common() if scheme)

    def scheme(self, place: Place, prefix: str | None = None) -> Scheme | None:
        """`prefix` starts the names of the layer's MoE block, if they are known."""
        config = self.config
        if config is None:
            return None
        method = config.word("quant_method", "modelopt" if "quant_algo" in config else None)
        is_mixed = config.word("quant_algo", "") == "mixed_precision"
        # ModelOpt may requantise only some layers of a native checkpoint.
        if is_mixed and (listed := self._listed(place)):
            schemes = {self._modelopt(each) for each in listed}
            return _only(schemes, config, "quantized_layers")
        if method.startswith("modelopt"):
            return None if is_mixed else self._modelopt(config)
        if method in ("compressed-tensors", "compressed_tensors"):
            return self._compressed_tensors(config, place, prefix)
        if method in ("mxfp8", "mxfp4"):
            return _MODELOPT[method]
        if method in ("fp8", "deepseek_v4_fp8"):
            native = _native(config, self.model)
            return native if is_mixed else _requantised(config, place, native)
        expected = "expected fp8, mxfp8, mxfp4, compressed-tensors or modelopt as the format"
        raise config.refusal("quant_method", expected)

    def _listed(self, place: Place) -> list[Section]:
        if place.number is None:
            places = [each for each in self._by_place if each.mtp == place.mtp]
        else:
            places = [place, Place(None, place.mtp)]
        return [module for each in places for module in self._by_place.get(each, ())]

    @functools.cached_property
    def _by_place(self) -> dict[Place, list[Section]]:
        assert self.config is not None
        modules, found = self.config.section("quantized_layers"), defaultdict(list)
        for name in modules.values:
            if "experts" in name.split("."):
                found[Place.of(name)].append(modules.section(name))
        return found

    def _modelopt(self, config: Section) -> Scheme:
        if config.word("quant_algo") not in _MODELOPT:
            expected = f"expected one of {', '.join(_MODELOPT).upper()} as the format"
            raise config.refusal("quant_algo", expected)
        format, static = _MODELOPT[config.word("quant_algo")]
        # A weight-only checkpoint may show that in its groups alone.
        bits = 8 // format.values_per_byte
        alike = [each for each in self._groups if _bits(each) == bits]
        is_weight_only = bool(alike) and not any("input_activations" in each for each in alike)
        return Scheme(format, static and not is_weight_only)

    @functools.cached_property
    def _groups(self) -> list[Section]:
        if self.config is None or "config_groups" not in self.config:
            return []
        groups = self.config.section("config_groups")
        return [groups.section(name) for name in groups.values]

    @functools.cached_property
    def _targets(self) -> list[tuple[set[str], list[re.Pattern[str]]]]:
        """Each group's names and patterns."""
        found = []
        for group in self._groups:
            names = set(map(str, group.items("targets")))
            try:
                found.append((names, [re.compile(n[3:]) for n in names if n.startswith("re:")]))
            except re.error as error:
                raise group.error("targets", f"a pattern is not valid: {error}") from error
        return found

    def _compressed_tensors(
        self, config: Section, place: Place, prefix: str | None
    ) -> Scheme | None:
        config.absent_or("transform_config", {}, because="rotated formats are not supported")
        config.section("config_groups")
        if len(self._groups) == 1:
            return _group(self._groups[0])
        prefixes = [prefix] if prefix else []
        if not place.mtp:  # Targets name the modules of a model, which may differ from its tensors.
            for stack, block in itertools.product(_STACKS, _BLOCKS):
                prefixes.append(f"{stack}.layers.{place.number or 0}.{block}")
        names = {start + module for start in prefixes for module in _MODULES}
        by_name, by_class = [], []
        for group, (exact, patterns) in zip(self._groups, self._targets, strict=True):
            if names & exact or any(any(map(each.match, names)) for each in patterns):
                by_name.append(group)
            if "Linear" in exact:
                by_class.append(group)
        chosen = {_group(group) for group in by_name or by_class}
        return _only(chosen, config, "config_groups") if chosen else None


def _unwrapped(config: Section) -> Section:
    return config.section("quantization") if "quantization" in config else config


def _bits(group: Section) -> object:
    return group.section("weights").values.get("num_bits") if "weights" in group else None


def _native(config: Section, model: Section) -> Scheme:
    config.absent_or("fmt", "e4m3", "float8_e4m3fn", because="e4m3 is the only FP8 format")
    for each, key in itertools.product((config, model), ("expert_dtype", "store_dtype")):
        each.absent_or(key, "fp8", "fp4", "mxfp4", because="expected fp8 or fp4 as the format")
        if each.word(key, "fp8") != "fp8":
            return Scheme(MXFP4)
    config.absent_or("activation_scheme", "dynamic", "static", because="expected dynamic or static")
    block = config.items("weight_block_size")
    if not block:
        return Scheme(PER_TENSOR_FP8, config.word("activation_scheme", "dynamic") == "static")
    if block not in ([BLOCK, BLOCK], [1, MX_GROUP]):
        raise config.refusal("weight_block_size", "expected [128, 128], or [1, 32] for MXFP8")
    return Scheme(BLOCK_FP8 if block[0] == BLOCK else MXFP8)


def _requantised(config: Section, place: Place, native: Scheme) -> Scheme:
    """An NVFP4 export of DeepSeek-V4 or V4.1 keeps the native config, and adds `moe_quant_algo`."""
    exported = _MODELOPT.get(config.word("moe_quant_algo", ""))
    if exported is None or native.format.element != "e2m1":
        return native
    name = f"{'mtp' if place.mtp else 'layers'}.{place.number or 0}.ffn.experts"
    is_kept = any(fnmatch.fnmatchcase(name, str(each)) for each in config.items("ignore"))
    return native if is_kept else exported


def _group(group: Section) -> Scheme:
    weights = group.section("weights")
    weights.absent_or("symmetric", True, because="formats with zero points are not supported")
    kind = weights.word("type"), weights.integer("num_bits"), weights.word("strategy")
    size = weights.integer("group_size") if kind[2].endswith("group") else 0
    format = _COMPRESSED.get((*kind, size))
    if format is None:
        found = f"that format is {kind[0].upper()}{kind[1]} by {kind[2]}"
        expected = "expected FP8 by tensor, channel or block, MXFP8, MXFP4 or NVFP4"
        raise group.refusal("weights", f"{found}, {expected}")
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
        found = ", ".join(sorted(scheme.format.name for scheme in schemes))
        raise config.refusal(key, f"expected one format for a layer's experts, and found {found}")
    return next(iter(schemes))
