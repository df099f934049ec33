"""Which experts and which intermediate values fall to one rank. Imports no torch."""

import dataclasses
import numbers
from dataclasses import dataclass

from fi_compat.errors import InputError
from fi_compat.spec import Format, LayerSpec, round_up


@dataclass(frozen=True)
class Share:
    experts: range
    inner: range
    """The intermediate values. They are whole units, or lie within one."""
    width: int
    """The rank's intermediate size: `inner`, then zeros."""


@dataclass(frozen=True)
class Ranks:
    tp_rank: int = 0
    tp_size: int = 1
    ep_rank: int = 0
    ep_size: int = 1

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            least = int(name.endswith("size"))
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or value < least:
                raise InputError(f"{name} is {value!r}; expected an integer of at least {least}.")
        for kind, rank, size in (
            ("tp", self.tp_rank, self.tp_size),
            ("ep", self.ep_rank, self.ep_size),
        ):
            if rank >= size:
                raise InputError(f"{kind}_rank is {rank}; expected less than {kind}_size={size}.")

    def experts(self, experts: int) -> range:
        if self.ep_size > experts:
            raise InputError(
                f"ep_size is {self.ep_size}; expected at most the {experts} experts. Use tensor "
                "parallelism for the rest."
            )
        return _deal(experts, self.ep_rank, self.ep_size)

    def share(self, format: Format, experts: int, intermediate: int) -> Share:
        """Where the parts do not come out even, the lower ranks get the larger ones."""
        mine = self.experts(experts)
        if self.tp_size == 1 and format.weight_scale.columns is None:
            return Share(mine, range(intermediate), intermediate)
        unit = format.unit
        inner = _inner(intermediate, unit, self.tp_rank, self.tp_size)
        return Share(mine, inner, round_up(len(inner), unit))


def shard(
    spec: LayerSpec, tp_rank: int = 0, tp_size: int = 1, ep_rank: int = 0, ep_size: int = 1
) -> LayerSpec:
    """Describe what `Weights.shard` makes of a layer. Rank 0 is never smaller than another."""
    ranks = Ranks(tp_rank, tp_size, ep_rank, ep_size)
    share = ranks.share(spec.format, spec.local_experts, spec.intermediate)
    return dataclasses.replace(
        spec,
        local_experts=len(share.experts),
        expert_offset=spec.expert_offset + share.experts.start,
        intermediate=share.width,
    )


def _deal(count: int, index: int, parts: int) -> range:
    each, extra = divmod(count, parts)
    return range(index * each + min(index, extra), (index + 1) * each + min(index + 1, extra))


def _inner(intermediate: int, unit: int, rank: int, size: int) -> range:
    units = -(-intermediate // unit)
    if size <= units:
        mine = _deal(units, rank, size)
        return range(mine.start * unit, min(mine.stop * unit, intermediate))
    # Ranks share a unit. They cut it between pairs, since two FP4 values share a byte.
    groups = [_deal(size, index, units) for index in range(units)]
    pairs = [(min(unit, intermediate - index * unit) + 1) // 2 for index in range(units)]
    if any(len(group) > count for group, count in zip(groups, pairs, strict=True)):
        raise InputError(
            f"tp_size is {size}, which leaves some rank none of the intermediate size "
            f"{intermediate}. Use a smaller one, and expert parallelism for the rest."
        )
    index = next(index for index, group in enumerate(groups) if rank in group)
    mine = _deal(pairs[index], rank - groups[index].start, len(groups[index]))
    return range(index * unit + 2 * mine.start, min(index * unit + 2 * mine.stop, intermediate))
