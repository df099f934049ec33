"""What every weight format shares."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.numerics import codecs, microscaling
from fi_compat.spec import Format
from fi_compat.spec.sharding import Ranks
from fi_compat.weights import cutting

_Self = TypeVar("_Self", bound="Weights")


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """`gate_up` is [E, 2I, H] with the gate first, `down` is [E, H, I], and scales multiply.

    One rank's share of the experts also gives the layer's `num_experts` and its `expert_offset`.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor
    _: KW_ONLY
    num_experts: int | None = None
    expert_offset: int = 0

    _format: ClassVar[Format]
    _inner_scales: ClassVar[tuple[str, ...]] = ("gate_up_scale", "down_scale")
    """The scales that vary along the intermediate axis."""

    def __post_init__(self) -> None:
        format = self._format
        check_pair(self.gate_up, self.down, (codecs.value_type(format),), format.values_per_byte)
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
        parts = {
            "gate_up": cutting.gate_up(self.gate_up, share, inner),
            "down": cutting.down(self.down, share, inner),
        }
        for name, scale in scales_of(self).items():
            if name in self._inner_scales:
                cut = cutting.down if name == "down_scale" else cutting.gate_up
                parts[name] = cut(scale, share, inner, scale=True)
            else:
                parts[name] = cutting.experts(scale, share)
        offset = self.expert_offset + share.experts.start
        return type(self)(**parts, num_experts=self.num_experts, expert_offset=offset)

    def _check_scale_shapes(self) -> None:
        raise NotImplementedError

    def __repr__(self) -> str:
        local, hidden, intermediate = sizes_of(self)
        return (
            f"{type(self).__name__}(experts {self.expert_offset} to "
            f"{self.expert_offset + local - 1} of {self.num_experts}, hidden={hidden}, "
            f"intermediate={intermediate}, device={self.gate_up.device})"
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


def check_pair(
    gate_up: Tensor, down: Tensor, dtypes: tuple[torch.dtype, ...], per_byte: int = 1
) -> None:
    packed = f" / {per_byte}" if per_byte > 1 else ""
    checks.tensor("gate_up", gate_up, dtypes)
    if gate_up.ndim != 3 or gate_up.shape[1] % (2 * per_byte) or not gate_up.numel():
        raise checks.wrong_shape("gate_up", gate_up, f"[experts, 2 x intermediate, hidden{packed}]")
    experts, rows, stored = gate_up.shape
    shape = experts, stored * per_byte, rows // 2 // per_byte
    meaning = f"[experts, hidden, intermediate{packed}] to match gate_up"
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
    for name, height, width in (("gate_up", 2 * inner, hidden), ("down", hidden, inner)):
        scale, shape = scales_of(weights)[f"{name}_scale"], tile.grid(height, width)
        meaning = f"one scale per {tile.rows} x {tile.columns} block of {name}"
        checks.tensor(f"{name}_scale", scale, (scale.dtype,), (experts, *shape), meaning)


def check_scales_by_expert(scales: dict[str, Tensor], experts: int) -> None:
    """Check scales that are one value or one per expert. Gate and up may have one each."""
    for name, scale in scales.items():
        widths = (1, 2) if name.startswith("gate_up") else (1,)
        by_expert = scale.shape[:1] == (experts,) and scale.numel() / experts in widths
        if scale.numel() != 1 and not by_expert:
            pairs = f" or [{experts}, 2]" if len(widths) > 1 else ""
            raise checks.wrong_shape(name, scale, f"a single value or [{experts}]{pairs}")
    if ("input_scale" in scales) != ("down_input_scale" in scales):
        raise InputError(
            "Only one of input_scale and down_input_scale is given; expected both, for static "
            "activation scales, or neither, for dynamic ones."
        )


def check_scale_values(weights: Weights) -> None:
    """Refuse scales that no quantiser produces. Reads the device, so it belongs at load."""
    for name, scale in scales_of(weights).items():
        # Activations are divided by their scales, so those may not be zero either.
        divides = "input" in name
        if scale.dtype == torch.uint8:
            bad, scale = scale == microscaling.E8M0_NAN, scale.view(torch.float8_e8m0fnu)
        elif scale.dtype in checks.FP8:  # Read as bytes, to spare a copy in fp32.
            bits = scale.view(torch.uint8)
            bad = (bits == 0x7F) | (bits > 0x80)
        else:
            bad = ~(scale.isfinite() & (scale > 0 if divides else scale >= 0))
        if bad.any():
            where = bad.nonzero()[0].tolist()
            raise InputError(
                f"{name}{where or ''} is {scale[tuple(where)].float().item()}; expected finite "
                f"scales {'above zero' if divides else 'of zero or more'}. Check that the "
                "checkpoint's scales were loaded."
            )
