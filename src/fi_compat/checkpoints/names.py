"""Finds one layer's MoE block among a checkpoint's tensor names."""

import dataclasses
import re
from collections import defaultdict
from typing import NamedTuple

from fi_compat.checkpoints import matrix
from fi_compat.checkpoints.matrix import Matrix
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError
from fi_compat.models.families import Family
from fi_compat.models.quantization import Place

# Gate, up and down. A name with a number is one expert's, and the others stack all experts.
_FLAT = "experts.mlp.w1", "experts.mlp.v1", "experts.mlp.w2"
_NAMINGS = (
    ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),
    ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
    ("experts.gate_proj", "experts.up_proj", "experts.down_proj"),
    ("experts.fc1", "experts.fc1", "experts.fc2"),
    ("input_linear", "input_linear", "output_linear"),
    ("moe.gate_proj", "moe.up_proj", "moe.down_proj"),
    _FLAT,
)
_EXPERT_TENSOR = re.compile(
    r"(?P<layer>(?:.*?\.)?(?:layers|blocks|mtp|mtp_block)\.\d+\.(?:mtp_\w+\.)?)"
    r"(?P<block>(?:mlp|feed_forward|block_sparse_moe|ffn|mixer|moe)\.)?"
    r"(?P<stem>experts\.(?:\d+\.|mlp\.)?(?:\w+?_proj|(?:w|v|fc)\d)|(?:in|out)put_linear|moe\.\w+?_proj)"
    r"[._]?(?P<suffix>.*)"
)
_OTHER_STACKS = re.compile(r"(^|\.)(talker|visual|vision_\w+|audio_\w+)\.")
_KNOWN = {
    *matrix.VALUES,
    *matrix.SCALE,
    *matrix.GLOBAL_SCALE,
    *matrix.INPUT_SCALE,
    *matrix.HARMLESS,
}


class Found(NamedTuple):
    layer: str
    """What all names in the layer start with."""
    prefix: str
    """What those in its MoE block start with."""
    stems: dict[str, dict[str, str]]
    """The experts' tensor names, by stem and suffix."""


class Block:
    def __init__(
        self, tensors: Tensors, found: Found, sizes: tuple[int, int, int], family: Family
    ) -> None:
        """`sizes` are the count of experts, their hidden size and their intermediate size."""
        self._tensors, self._family = tensors, family
        self._experts, self._inward = sizes[0], (sizes[2], sizes[1])
        self._layer, self.prefix, self._stems = found
        self._naming = self._find_naming()

    def name(self, choices: tuple[str, ...]) -> str | None:
        """A router's tensors may lie beside the block, as well as within it."""
        names = (start + each for start in (self.prefix, self._layer) for each in choices)
        return next((name for name in names if name in self._tensors.shards), None)

    def matrices(self, expert: int, per_byte: int = 1) -> list[Matrix]:
        """Return the expert's gate if it has one, up and down, turned to fit the config."""
        *first, last = self._naming
        is_joined, is_flat = first[1:] == first[:1], self._naming == _FLAT
        stacked = None if "{}" in last else self._experts

        def at(pattern: str, shape: tuple[int, int], half: int | None) -> Matrix:
            stem = pattern.format(expert)
            return Matrix(
                self._tensors, self.prefix + stem, self._stems[stem], shape, expert, stacked, half,
                transposed=is_flat and pattern == last,
                interleaved=half is not None and self._family.interleaved,
                flat=is_flat,
            )  # fmt: skip

        found = [at(each, self._inward, n if is_joined else None) for n, each in enumerate(first)]
        found.append(at(last, self._inward[::-1], None))
        if not is_joined:
            return found
        # A square matrix does not show whether it is transposed. The other one then does.
        turned = [dataclasses.replace(each, transposed=True) for each in found]
        names = [each.name(matrix.VALUES) for each in found]
        shapes = [each.values_shape(name) for each, name in zip(found, names, strict=True)]
        wanted = [[each.stored_shape((1, per_byte)) for each in way] for way in (found, turned)]
        if shapes not in wanted:
            raise InputError(
                f"{self._tensors.origin}: {names[0]} has shape {list(shapes[0])} and {names[2]} "
                f"{list(shapes[2])}; going by the config's sizes, expected {list(wanted[0][0])} "
                f"and {list(wanted[0][2])}, or both transposed."
            )
        return found if shapes == wanted[0] else turned

    def first_values(self, expert: int) -> str:
        """The name of the tensor that holds an expert's first matrix."""
        stem = self._naming[0].format(expert)
        parts = self._stems[stem]
        for suffix in matrix.VALUES:
            if suffix in parts:
                return parts[suffix]
        raise self._tensors.missing(f"{self.prefix}{stem}.weight")

    def has_any(self, suffixes: tuple[str, ...]) -> bool:
        return any(parts.keys() & set(suffixes) for parts in self._stems.values())

    def _find_naming(self) -> tuple[str, ...]:
        stems = {
            re.sub(r"\.\d+\.", ".{}.", stem): stem
            for stem, parts in self._stems.items()
            if parts.keys() & set(matrix.VALUES)
        }
        fitting = [naming for naming in _NAMINGS if stems.keys() & set(naming[:2])]
        if len(fitting) != 1:
            seen = ", ".join(self.prefix + stem for stem in list(stems.values())[:6]) or "scales"
            raise InputError(
                f"{self._tensors.origin}: the experts' layout is "
                f"{'ambiguous' if fitting else 'not known'}: it has {seen}. Expected one of "
                f"{', '.join(naming[0].format('N') for naming in _NAMINGS)}."
            )
        family, naming = self._family, fitting[0]
        known = _KNOWN.union(matrix.BIAS * family.expert_biases)
        for parts in self._stems.values():
            for suffix in parts.keys() - known:
                raise InputError(
                    f"{self._tensors.origin}: {parts[suffix]} is not a weight or a scale, and "
                    "leaving it out would change the result. Such experts are not supported."
                )
        if not family.activation.gated and naming[0] in stems:
            raise InputError(
                f"{self._tensors.origin} has {self.prefix}{stems[naming[0]]}, but its model_type's "
                "experts have no gate. Check that the config belongs to these weights."
            )
        return naming if family.activation.gated else naming[1:]


def find(tensors: Tensors, layer: int, moe_layers: tuple[int, ...] = ()) -> Found:
    """Find a layer of the main stack."""
    blocks = [each for each in _blocks(tensors, f".{layer}.") if _place(each) == Place(layer)]
    if len(blocks) > 1:
        raise InputError(
            f"{tensors.origin}: layer {layer} is ambiguous; there are experts under "
            f"{' and '.join(sorted(each.prefix for each in blocks))}"
        )
    if not blocks and moe_layers and layer not in moe_layers:
        raise InputError(
            f"layer is {layer}, which has no experts in {tensors.origin}. Its MoE layers are "
            f"{', '.join(map(str, moe_layers))}."
        )
    if not blocks:
        raise tensors.missing(f"of layer {layer}'s experts (model.layers.{layer}.mlp.experts.*)")
    return blocks[0]


def find_mtp(tensors: Tensors, index: int, depth: int) -> Found:
    """MTP layers have a stack of their own, or follow the main one's `depth` layers."""
    places = [(_place(each), each) for each in _blocks(tensors, "")]
    blocks = sorted(
        ((place.number or 0, each.prefix), each)
        for place, each in places
        if place.mtp or 0 < depth <= (place.number or 0)
    )
    if index >= len(blocks):
        there = ", ".join(f"{n} for {each.prefix}" for n, (_, each) in enumerate(blocks))
        raise InputError(
            f"layer is {index}, but {tensors.origin} has {len(blocks)} MTP layers with experts"
            + (f". Give {there}" if blocks else ". Leave mtp out.")
        )
    return blocks[index][1]


def mtp_number(found: Found, depth: int) -> int:
    """An MTP layer's place in a config's lists, where it follows the main stack's layers."""
    has_own_stack = re.search(r"(^|\.)mtp\D*\.\d+\.", found.layer)
    return (_place(found).number or 0) + (depth if has_own_stack else 0)


def _place(found: Found) -> Place:
    return Place.of(found.layer)


def _blocks(tensors: Tensors, containing: str) -> list[Found]:
    blocks: dict[tuple[str, str], dict[str, dict[str, str]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for name in tensors.shards:
        part = _EXPERT_TENSOR.fullmatch(name) if containing in name else None
        if part and not _OTHER_STACKS.search(part["layer"]):
            prefix = part["layer"] + (part["block"] or "")
            blocks[part["layer"], prefix][part["stem"]][part["suffix"]] = name
    return [Found(*starts, stems) for starts, stems in blocks.items()]
