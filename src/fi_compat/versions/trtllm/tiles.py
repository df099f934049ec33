"""Which of the GEMM's tile sizes a call may take.

A tactic is a tile size and a number. Which kernels the number stands for is known only to the
closed binaries' table, so a tile size is withheld whole if any of its kernels is reported to fail.
"""

from dataclasses import dataclass
from typing import NamedTuple

from fi_compat.spec import parts
from fi_compat.versions.trtllm.kernels import Kernel
from fi_compat.versions.trtllm.remedies import Remedy

STATIC_TILE = 64
"""Here the kernels with a static scheduler hang, and those with a persistent one do not."""
_WIDEST = 256
_MOST_SMS = 256
"""More than any GPU has that runs these kernels."""
_WEIGHT_ROWS_PER_CTA = 128


class Work(NamedTuple):
    """The sizes of one call, as FlashInfer's launcher sees them."""

    choices: int
    """Tokens times top_k."""
    experts: int
    local_experts: int
    weight_rows: int
    """Of the shorter of an expert's two matrices."""

    @property
    def load(self) -> float:
        return self.choices / self.local_experts

    @property
    def load_that_fills_the_gpu(self) -> float:
        """From here on, tiles of 64 rows make more thread blocks than there are SMs."""
        tiles = _MOST_SMS // parts(self.weight_rows, _WEIGHT_ROWS_PER_CTA) + 1
        return STATIC_TILE * tiles / self.local_experts

    def most_tiles(self, experts: int, tile: int) -> int:
        """The launcher's bound: a tile for each choice until every expert has one."""
        return min(experts, self.choices) + max(0, self.choices - experts) // tile

    def default_tiles(self) -> tuple[int, ...]:
        """Untuned, the launcher takes the largest tile below the load that it has kernels for."""
        if self.load > 128:
            return 32, 64, 128, *([192] if self.load > 192 else [])
        return next(((tile,) for tile in (8, 16, 32) if self.load <= 2 * tile), (32, 64))


@dataclass(frozen=True)
class TileRule:
    widest: int = _WIDEST
    withheld: frozenset[int] = frozenset()

    @classmethod
    def of(cls, remedies: tuple[Remedy, ...], kernel: Kernel) -> "TileRule":
        sizes = {Remedy.NO_TILE_64: STATIC_TILE, Remedy.NO_TILE_192: 192}
        return cls(
            kernel.widest_unpaired_tile if Remedy.UNPAIRED_TILES in remedies else _WIDEST,
            frozenset(tile for remedy, tile in sizes.items() if remedy in remedies),
        )

    def allows(self, tile: int) -> bool:
        """May any of this size's kernels run?"""
        return tile <= self.widest and tile not in self.withheld

    def allows_untuned(self, tile: int, work: Work) -> bool:
        """May the kernels run that the launcher picks for this size by itself?

        It prefers the persistent scheduler where a GEMM has more thread blocks than there are SMs.
        """
        if tile != STATIC_TILE or tile > self.widest:
            return self.allows(tile)
        blocks = work.most_tiles(work.local_experts, tile)
        return (
            self.allows(tile) or blocks * parts(work.weight_rows, _WEIGHT_ROWS_PER_CTA) > _MOST_SMS
        )

    def allows_default(self, work: Work) -> bool:
        return all(self.allows_untuned(tile, work) for tile in work.default_tiles())


ANY_TILE = TileRule()
