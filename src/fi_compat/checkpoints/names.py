"""Finds one layer's MoE block among a checkpoint's tensor names."""

import dataclasses
import re
from collections import defaultdict

from fi_compat.checkpoints import matrix
from fi_compat.checkpoints.matrix import Matrix
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError

GATE = ("gate.weight", "router.weight", "router.layer.weight")
BIAS = ("gate.e_score_correction_bias", "e_score_correction_bias")

# Gate, up and down. A name with a number is one expert's, and the others stack all experts.
_NAMINGS = (
    ("experts.{}.gate_proj", "experts.{}.up_proj", "experts.{}.down_proj"),
    ("experts.{}.w1", "experts.{}.w3", "experts.{}.w2"),
    ("experts.gate_up_proj", "experts.gate_up_proj", "experts.down_proj"),
    ("experts.gate_proj", "experts.up_proj", "experts.down_proj"),
    ("input_linear", "input_linear", "output_linear"),
)
_EXPERT_TENSOR = re.compile(r"(experts\.(?:\d+\.)?(?:\w+?_proj|w\d)|(?:in|out)put_linear)[._]?(.*)")
_OTHER_STACKS = {"talker", "mtp", "visual", "vision_model", "audio_tower"}
_KNOWN = {
    *matrix.VALUES,
    *matrix.SCALE,
    *matrix.GLOBAL_SCALE,
    *matrix.INPUT_SCALE,
    *matrix.HARMLESS,
}


class Block:
    def __init__(
        self,
        tensors: Tensors,
        layer: int,
        experts: int,
        hidden: int,
        intermediate: int,
        moe_layers: tuple[int, ...] = (),
    ) -> None:
        self._tensors, self._experts, self._inward = tensors, experts, (intermediate, hidden)
        self.prefix, self._stems = _find(tensors, layer, moe_layers)
        self._naming = self._find_naming()

    def name(self, choices: tuple[str, ...]) -> str | None:
        names = (self.prefix + choice for choice in choices)
        return next((name for name in names if name in self._tensors.shards), None)

    def matrices(self, expert: int, per_byte: int = 1) -> list[Matrix]:
        """Return the expert's gate, up and down, turned so that their shapes fit the config."""
        naming, inward = self._naming, self._inward
        halves = (0, 1, None) if naming[0] == naming[1] else (None, None, None)
        stacked = None if "{}" in naming[0] else self._experts
        stems = [pattern.format(expert) for pattern in naming]
        found = [
            Matrix(
                self._tensors, self.prefix + stem, self._stems[stem], shape, expert, stacked, half
            )
            for stem, shape, half in zip(stems, (inward, inward, inward[::-1]), halves, strict=True)
        ]
        if halves[0] is None:
            return found
        # A square matrix does not show whether it is transposed. The other one then does.
        turned = [dataclasses.replace(each, transposed=True) for each in found]
        names = [each.name(matrix.VALUES) for each in found]
        shapes = [self._tensors.shape(name) for name in names]
        wanted = [[each.stored_shape((1, per_byte)) for each in way] for way in (found, turned)]
        if shapes not in wanted:
            raise InputError(
                f"{self._tensors.origin}: {names[0]} has shape {list(shapes[0])} and {names[2]} "
                f"{list(shapes[2])}; going by the config's sizes, expected {list(wanted[0][0])} "
                f"and {list(wanted[0][2])}, or both transposed."
            )
        return found if shapes == wanted[0] else turned

    def gate_values(self, expert: int) -> str:
        """The name of the tensor that holds an expert's gate matrix."""
        stem = self._naming[0].format(expert)
        parts = self._stems[stem]
        for suffix in matrix.VALUES:
            if suffix in parts:
                return parts[suffix]
        raise self._tensors.missing(f"{self.prefix}{stem}.weight")

    def _find_naming(self) -> tuple[str, str, str]:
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
        for parts in self._stems.values():
            for suffix in parts.keys() - _KNOWN:
                raise InputError(
                    f"{self._tensors.origin}: {parts[suffix]} is not a weight or a scale, and "
                    "leaving it out would change the result. Such experts are not supported."
                )
        return fitting[0]


def _find(
    tensors: Tensors, layer: int, moe_layers: tuple[int, ...]
) -> tuple[str, dict[str, dict[str, str]]]:
    """Return the block's prefix, and its experts' tensor names by stem and suffix."""
    inside = re.compile(rf"((?:.*\.)?layers\.{layer}\.(?:mlp|feed_forward|block_sparse_moe)\.)(.*)")
    blocks: dict[str, dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for name in tensors.shards:
        place = inside.fullmatch(name)
        part = place and _EXPERT_TENSOR.fullmatch(place[2])
        if place and part and not _OTHER_STACKS.intersection(place[1].split(".")):
            blocks[place[1]][part[1]][part[2]] = name
    if len(blocks) > 1:
        raise InputError(
            f"{tensors.origin}: layer {layer} is ambiguous; there are experts under "
            f"{' and '.join(sorted(blocks))}"
        )
    if not blocks and moe_layers and layer not in moe_layers:
        raise InputError(
            f"layer is {layer}, which has no experts in {tensors.origin}. Its MoE layers are "
            f"{', '.join(map(str, moe_layers))}."
        )
    if not blocks:
        raise tensors.missing(f"of layer {layer}'s experts (model.layers.{layer}.mlp.experts.*)")
    return blocks.popitem()
