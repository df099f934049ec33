"""What every weight format shares."""

import dataclasses
import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, TypedDict, TypeVar

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.numerics import codecs, microscaling
from fi_compat.spec import Format
from fi_compat.spec.activations import ACTIVATIONS, BIASES, SWIGLU, Activation, halves, terms_of
from fi_compat.spec.sharding import Ranks
from fi_compat.weights import slicing

_Self = TypeVar("_Self", bound="Weights")


class Keywords(TypedDict, total=False):
    """What each format's `quantize` passes on to the weights that it makes."""

    num_experts: int | None
    expert_offset: int
    activation: Activation
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """`gate_up` is [E, 2I, H] with the gate first, `down` is [E, H, I], and scales multiply.

    One rank's share of the experts also gives the layer's `num_experts` and its `expert_offset`.
    With an activation that has no gate, `gate_up` is [E, I, H]. A bias has a value for each row.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor
    _: KW_ONLY
    num_experts: int | None = None
    expert_offset: int = 0
    activation: Activation = SWIGLU
    gate_up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    _format: ClassVar[Format]
    _inner_scales: ClassVar[tuple[str, ...]] = ("gate_up_scale", "down_scale")
    """The scales that vary along the intermediate axis."""

    def __post_init__(self) -> None:
        if not hasattr(self, "_format"):
            raise InputError(
                "Weights is only the base of the formats; expected one such as BlockFp8Weights."
            )
        format = self._format
        types = (codecs.value_type(format),)
        _check_pair(self.gate_up, self.down, types, self.activation, format.values_per_byte)
        for name, values in zip(BIASES, (self.gate_up, self.down), strict=True):
            if (bias := getattr(self, name)) is not None:
                meaning = f"a value for each row of {name.removesuffix('_bias')}"
                checks.tensor(name, bias, checks.FLOATS, values.shape[:2], meaning, values.device)
        offset = checks.integer("expert_offset", self.expert_offset, least=0)
        local = len(self.gate_up)
        total = local if self.num_experts is None else self.num_experts
        total = checks.integer("num_experts", total, least=1)
        if offset + local > total:
            raise InputError(
                f"expert_offset={offset} and these {local} experts reach past num_experts={total}. "
                "Set num_experts to the whole layer's count."
            )
        object.__setattr__(self, "num_experts", total)
        object.__setattr__(self, "expert_offset", offset)
        for name, scale in scales_of(self).items():
            dtypes = codecs.accepted_scale_types(format)
            if torch.float32 in dtypes or name not in ("gate_up_scale", "down_scale"):
                dtypes = checks.FLOATS
            checks.tensor(name, scale, dtypes, device=self.gate_up.device)
        self._check_scale_shapes()

    def shard(
        self: _Self, tp_rank: int = 0, tp_size: int = 1, ep_rank: int = 0, ep_size: int = 1
    ) -> _Self:
        """Return a copy of one rank's share. The outputs of all ranks sum to the whole.

        Expert parallelism deals out experts, and tensor parallelism the intermediate size.
        Nothing is requantised: a rank gets whole scale blocks, or part of one padded with zeros.
        """
        local, _, inner = sizes_of(self)
        share = Ranks(tp_rank, tp_size, ep_rank, ep_size).share(self._format, local, inner)
        if tp_size == ep_size == 1:
            return self
        first = functools.partial(slicing.gate_up, halves=halves(self.activation))
        parts: dict[str, Any] = {
            "gate_up": first(self.gate_up, share, inner),
            "down": slicing.down(self.down, share, inner),
        }
        for name, scale in scales_of(self).items():
            if name in self._inner_scales:
                cut = slicing.down if name == "down_scale" else first
                parts[name] = cut(scale, share, inner, scale=True)
            else:
                parts[name] = slicing.experts(scale, share)
        if self.gate_up_bias is not None:
            parts["gate_up_bias"] = first(self.gate_up_bias, share, inner)
        if self.down_bias is not None:
            parts["down_bias"] = slicing.down_bias(self.down_bias, share)
        offset = self.expert_offset + share.experts.start
        return dataclasses.replace(self, **parts, expert_offset=offset)

    def _check_scale_shapes(self) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        local, hidden, intermediate = sizes_of(self)
        activation = f"{self.activation}, " * (self.activation != SWIGLU)
        return (
            f"{type(self).__name__}(experts {self.expert_offset} to "
            f"{self.expert_offset + local - 1} of {self.num_experts}, hidden={hidden}, "
            f"intermediate={intermediate}, {activation}device={self.gate_up.device})"
        )


def format_of(weights: Weights | type[Weights]) -> Format:
    return weights._format


def scales_of(weights: Weights) -> dict[str, Tensor]:
    """The scale arguments that were given."""
    fields = (field for field in dataclasses.fields(weights) if field.name.endswith("_scale"))
    return {
        field.name: getattr(weights, field.name)
        for field in fields
        if not (field.default is None and getattr(weights, field.name) is None)
    }


def tensors_of(weights: Weights) -> dict[str, Tensor]:
    """All tensors that were given, by the names of their arguments and in their order."""
    return {name: each for name, each in vars(weights).items() if isinstance(each, Tensor)}


def on(device: torch.device, weights: _Self) -> _Self:
    moved: dict[str, Any] = {name: each.to(device) for name, each in tensors_of(weights).items()}
    return dataclasses.replace(weights, **moved)


def sizes_of(weights: Weights) -> tuple[int, int, int]:
    """Local experts, hidden size, intermediate size."""
    experts, hidden, stored = weights.down.shape
    return experts, hidden, stored * format_of(weights).values_per_byte


def term_names(weights: Weights) -> frozenset[str]:
    return frozenset((*terms_of(weights.activation), *tensors_of(weights).keys() & BIASES))


def check_floats(gate_up: Tensor, down: Tensor, keywords: Keywords) -> Activation:
    """Check what `quantize` is given, and return the activation."""
    activation = keywords.get("activation", SWIGLU)
    _check_pair(gate_up, down, checks.FLOATS, activation, 1)
    return activation


def _required(kind: type[Activation]) -> str:
    return ", ".join(each.name for each in dataclasses.fields(kind) if not hasattr(kind, each.name))


def _check_pair(
    gate_up: Tensor,
    down: Tensor,
    dtypes: tuple[torch.dtype, ...],
    activation: Activation,
    per_byte: int,
) -> None:
    if not isinstance(activation, ACTIVATIONS):
        known = ", ".join(f"fi_compat.{each.__name__}({_required(each)})" for each in ACTIVATIONS)
        raise InputError(f"activation is {activation!r}; expected one of {known}.")
    packed, count = f" / {per_byte}" if per_byte > 1 else "", halves(activation)
    checks.tensor("gate_up", gate_up, dtypes)
    if gate_up.ndim != 3 or gate_up.shape[1] % (count * per_byte) or not gate_up.numel():
        height = "2 x intermediate" if activation.gated else "intermediate"
        raise checks.wrong_shape("gate_up", gate_up, f"[experts, {height}, hidden{packed}]")
    experts, rows, stored = gate_up.shape
    shape = experts, stored * per_byte, rows // count // per_byte
    meaning = f"[experts, hidden, intermediate{packed}] to match gate_up"
    meaning += f", which for {type(activation).__name__} has no gate rows" * (not activation.gated)
    checks.tensor("down", down, dtypes, shape, meaning, gate_up.device)


def check_multiples(hidden: int, intermediate: int, format: Format) -> None:
    if hidden % format.unit or intermediate % format.unit:
        raise InputError(
            f"gate_up and down have hidden size {hidden} and intermediate size {intermediate}; "
            f"{format.title} expects multiples of {format.unit}. Pad them with zeros."
        )


def check_tiled_scales(weights: Weights) -> None:
    """Check that there is a scale for each of the format's tiles."""
    (experts, hidden, inner), tile = sizes_of(weights), format_of(weights).weight_scale
    check_multiples(hidden, inner, format_of(weights))
    for name, height, width in (
        ("gate_up", weights.gate_up.shape[1], hidden),
        ("down", hidden, inner),
    ):
        scale, shape = scales_of(weights)[f"{name}_scale"], tile.grid(height, width)
        meaning = f"one scale per {tile.rows} x {tile.columns} block of {name}"
        checks.tensor(f"{name}_scale", scale, (scale.dtype,), (experts, *shape), meaning)


def check_scales_by_expert(weights: Weights, scales: dict[str, Tensor]) -> None:
    """Check scales that are one value or one per expert. Gate and up may have one each."""
    experts = len(weights.gate_up)
    for name, scale in scales.items():
        widths = (1, 2) if name.startswith("gate_up") and weights.activation.gated else (1,)
        by_expert = scale.shape[:1] == (experts,) and scale.numel() / experts in widths
        if scale.numel() != 1 and not by_expert:
            pairs = f" or [{experts}, 2]" if len(widths) > 1 else ""
            raise checks.wrong_shape(name, scale, f"a single value or [{experts}]{pairs}")
    if ("input_scale" in scales) != ("down_input_scale" in scales):
        raise InputError(
            "Only one of input_scale and down_input_scale is given; expected both, for static "
            "activation scales, or neither, for dynamic ones."
        )


def check_values(weights: Weights) -> None:
    """Refuse scales and biases that no quantiser produces. Reads the device."""
    for name, scale in scales_of(weights).items():
        if scale.dtype == torch.uint8:
            bad, scale = scale == microscaling.E8M0_NAN, scale.view(torch.float8_e8m0fnu)
        elif scale.dtype in checks.FP8:  # Read as bytes, to spare a copy in fp32.
            bits = scale.view(torch.uint8)
            bad = (bits == 0x7F) | (bits > 0x80)
        else:
            bad = ~(scale.isfinite() & (scale >= 0))
        if bad.any():
            where = bad.nonzero()[0].tolist()
            raise InputError(
                f"{name}{where or ''} is {scale[tuple(where)].float().item()}; expected finite "
                "scales of zero or more. Check that the checkpoint's scales were loaded."
            )
    for name in BIASES:
        if (bias := getattr(weights, name)) is not None and not bias.isfinite().all():
            where = (~bias.isfinite()).nonzero()[0].tolist()
            raise InputError(f"{name}{where} is {bias[tuple(where)]}; expected finite values.")
