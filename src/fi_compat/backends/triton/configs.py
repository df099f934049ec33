"""Tile sizes by problem size, so that no call has to tune. benchmarks/tune.py measures them."""

from typing import NamedTuple

from fi_compat.backends.triton.language import HAS_KNOWN_GLUON, power_of_two
from fi_compat.spec import BLOCK, LayerSpec, parts
from fi_compat.spec.activations import SwiGLU
from fi_compat.spec.formats import Tile

QUANTIZE_BLOCKS = 16
"""Blocks of one token that a program quantises."""
SUM_WIDTH = 1024
"""Columns of one token that a program sums."""
LOADS_FOR_EVERY_TILE = 5, 20, 30, 120
"""Pairs per expert at which `choose` gives each of its grouped configurations."""
_INVARIANT_LOAD = 30
"""With `batch_invariant`, every batch takes the tiles for this many pairs per expert."""


class Tiles(NamedTuple):
    """One grouped GEMM. Tiles of fewer than 64 rows swap the operands."""

    rows: int
    width: int
    warps: int
    stages: int
    repeats: int = 1
    depth: int = BLOCK

    def arguments(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "WIDTH": self.width, "SWAP": self.rows < 64}
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


SPECIALISED = Tiles(128, 128, 12, 4)
"""Stands for the kernel in hopper.py. It can serve the second GEMM only if it served the first."""


class Grouped(NamedTuple):
    gate_up: Tiles
    down: Tiles


class Strips(NamedTuple):
    """One matrix-vector kernel: `width` rows, read `runs` x 16 columns at a time."""

    width: int
    runs: int
    warps: int


class FewTokens(NamedTuple):
    gate_up: Strips
    down: Strips


def can_specialise(spec: LayerSpec, capability: tuple[int, int]) -> bool:
    layout = spec.layout
    in_order = not (layout.interleaved or layout.shuffle or layout.blocked)
    # The kernel takes two blocks at a time, and crashes Triton 3.6 for a layer one block wide.
    fits = spec.format.weight_scale == Tile(BLOCK, BLOCK) and in_order and spec.hidden > BLOCK
    is_plain_swiglu = spec.activation is SwiGLU and spec.terms <= {"down_bias"}
    return fits and is_plain_swiglu and HAS_KNOWN_GLUON and capability == (9, 0)


def _tokens_to_tile_for(spec: LayerSpec, tokens: int) -> int:
    """With the same kernels for every batch, a token's sums are always taken in one order."""
    if spec.hints.batch_invariant:
        return parts(_INVARIANT_LOAD * spec.num_experts, spec.routing.top_k)
    return tokens


def choose(
    spec: LayerSpec, tokens: int, capability: tuple[int, int], specialised: bool = False
) -> Grouped | FewTokens:
    top_k, tokens = spec.routing.top_k, _tokens_to_tile_for(spec, tokens)
    load = tokens * top_k / spec.num_experts  # Pairs per expert, if routing is even.
    # This path reads an expert once per pair, which is fine while few pairs share one.
    if tokens <= 2 or (tokens <= 8 and load <= 0.25):
        runs = min(256, power_of_two(top_k * spec.intermediate // 16))
        return FewTokens(
            Strips(4, min(128, power_of_two(spec.hidden // 16)), 4),
            Strips(8, runs, 8) if runs == 256 else Strips(4, runs, 4),
        )
    if load <= 10:
        return Grouped(Tiles(16, 128, 4, 3), Tiles(16, 128, 4, 3 if spec.intermediate > 256 else 2))
    if load <= 24:
        return Grouped(Tiles(32, 128, 4, 3), Tiles(32, 128, 4, 2))
    if specialised:
        return Grouped(SPECIALISED, SPECIALISED)
    # Only the data-centre GPUs have the shared memory for a fourth stage.
    stages = 4 if capability[0] in (9, 10) else 3
    repeats = min(8 if load > 100 else 4, power_of_two(parts(spec.hidden, BLOCK)))
    return Grouped(Tiles(64, 128, 8, stages), Tiles(64, 128, 4, stages, repeats))


def choose_microscaled(spec: LayerSpec, tokens: int, capability: tuple[int, int]) -> Grouped:
    """Both GEMMs have the same rows. Only the data-centre GPUs have the memory for 128 of them."""
    tokens = _tokens_to_tile_for(spec, tokens)
    load = tokens * spec.routing.top_k / spec.num_experts
    is_fp4, is_large = spec.format.values_per_byte == 2, capability[0] in (9, 10)
    if tokens <= 2:
        first, second = (min(2048, power_of_two(each)) for each in (spec.hidden, spec.intermediate))
        return Grouped(Tiles(1, 4, 4, 1, depth=first), Tiles(1, 16, 4, 1, depth=second))
    if load <= 24:
        rows, depth = 16 if load <= 10 else 32, 256 if is_fp4 else 128
        return Grouped(Tiles(rows, 64, 4, 3, depth=depth), Tiles(rows, 128, 4, 3, depth=depth))
    rows, depth = 128 if is_large and load > 100 else 64, 128 if is_fp4 else 64
    return Grouped(Tiles(rows, 64, 4, 3, depth=depth), Tiles(rows, 128, 4, 3, depth=depth))
