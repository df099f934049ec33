"""Tile sizes by problem size, so that no call has to tune. benchmarks/tune.py measures them."""

from collections.abc import Mapping
from typing import NamedTuple

from fi_compat.kernels.common.finalize import ID_BITS
from fi_compat.kernels.common.language import power_of_two
from fi_compat.spec import BLOCK, LayerSpec, parts

MAX_TOKENS = 32_768
"""Bounds the scratch memory of a very long batch. Chunks this long lose nothing in speed."""
QUANTIZE_BLOCKS = 16
"""Blocks of one token that a program quantises."""
SUM_WIDTH = 1024
"""Columns of one token that a program sums."""
_WEIGHTS_IN_TWO_LAUNCHES = 32_000_000
"""About as many as Hopper reads in the time that the grouped path's further launches take. A higher
limit gains up to 3% with even routing, and loses more where some experts are popular."""
_FP4_IN_STRIPS = 250_000_000
"""Beyond so many weights, the Hopper kernel's quicker decoding makes up for those launches."""
_LONGEST_SORTED_ROW = 32_768
"""A program that sorts has a whole token in its registers."""
_INVARIANT_LOAD = 30
"""With `batch_invariant`, every batch takes the tiles for this many pairs per expert."""
_HOPPER_ACTIVATIONS = "SwiGLU", "SwiGLUStep", "GeGLU", "ReLU2"
_HOPPER_TERMS = frozenset(("alpha", "beta", "limit", "gate_up_bias", "down_bias"))
"""What sm90/activations.cuh has. A layer with anything else takes the portable kernels."""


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


class Grouped(NamedTuple):
    gate_up: Tiles
    down: Tiles


class Hopper(NamedTuple):
    """The kernel in sm90/, which fits its tiles to each expert's rows as it goes."""

    sorts_input: bool = False
    rows: int = 128
    """The most in a tile. Fewer leave room for more stages. FP8 always has 128."""
    down_rounds: int = 1
    """As in sizes.cuh."""
    steps_to_claim: int = 2
    """The next item is claimed so long before this one's last load. Any earlier, and the blocks
    would finish less evenly. Any later, and an H200 runs out of loads."""


class Strips(NamedTuple):
    """One matrix-vector kernel: `width` rows, read `runs` x 16 columns at a time."""

    width: int
    runs: int
    warps: int

    def within(self, runs: int) -> "Strips":
        """For rows that have only this many runs."""
        return self._replace(runs=min(self.runs, power_of_two(runs)))


class FewTokens(NamedTuple):
    gate_up: Strips
    down: Strips
    places: int
    """How many of a token's choices to expect among the local experts."""
    tokens_first: bool
    """All tokens go through a strip together. Two that share an expert then read it once."""


Config = Grouped | Hopper | FewTokens


class Step(NamedTuple):
    first: int
    """The least number of tokens that this configuration runs."""
    config: Config


def for_tokens(steps: list[Step], tokens: int) -> Config:
    return next(step.config for step in reversed(steps) if step.first <= tokens)


def steps(spec: LayerSpec, capability: tuple[int, int], hopper: bool = False) -> list[Step]:
    """Every configuration that a layer uses, by rising number of tokens."""
    tokens_per_load = spec.num_experts / spec.routing.top_k
    by_load: Mapping[int, Config]  # Each entry is for more pairs per expert than its key.
    if hopper:
        by_load = (_hopper_fp4 if spec.format.is_microscaled else _hopper_fp8)(spec)
    else:
        by_load = (_microscaled if spec.format.is_microscaled else _fp8)(spec, capability)
    if spec.hints.batch_invariant:  # With the same kernels, sums are always taken in one order.
        return [Step(1, by_load[max(load for load in by_load if load < _INVARIANT_LOAD)])]
    few = _most_for_few_tokens(spec, hopper)
    by_tokens: dict[int, Config] = {1: _few_tokens(spec, busy=False)}
    if few > 2:
        by_tokens[3] = _few_tokens(spec, busy=True)
    by_tokens |= {1 + max(few, int(load * tokens_per_load)): each for load, each in by_load.items()}
    return [*map(Step._make, by_tokens.items())]


def _most_for_few_tokens(spec: LayerSpec, hopper: bool) -> int:
    """The matrix-vector products save two launches, but decode an expert again for every pair."""
    chance = spec.routing.top_k / spec.num_experts
    weights = spec.local_experts * spec.hidden * (spec.first_rows + spec.intermediate)

    def pays(tokens: int) -> bool:
        if hopper and spec.format.is_microscaled and tokens * chance * weights > _FP4_IN_STRIPS:
            return False
        if tokens <= 8 and tokens * chance <= 0.25:  # About as fast, with far less scratch.
            return True
        read_again = tokens * (tokens - 1) / 2 * chance**2 * weights
        return tokens * chance <= 0.5 and read_again <= _WEIGHTS_IN_TWO_LAUNCHES

    return max(filter(pays, range(2, 17)), default=2)


def suits_hopper_kernel(spec: LayerSpec, capability: tuple[int, int]) -> bool:
    layout, pairs = spec.layout, MAX_TOKENS * spec.routing.top_k
    in_order = not (layout.interleaved or layout.shuffle or layout.blocked)
    # TMA needs rows of whole 16 bytes.
    is_fp4 = spec.format.element == "e2m1" and spec.hidden % 32 == spec.intermediate % 32 == 0
    has_format = in_order and (is_fp4 or not spec.format.is_microscaled)
    has_activation = spec.activation.__name__ in _HOPPER_ACTIVATIONS and spec.terms <= _HOPPER_TERMS
    ids_fit = spec.local_experts <= 2**ID_BITS.value and pairs << ID_BITS.value <= 2**31
    return capability == (9, 0) and has_format and has_activation and ids_fit


def _hopper_fp8(spec: LayerSpec) -> dict[int, Hopper]:
    """Sorting copies each row once. It pays where the tensor cores then read the row many times."""
    by_load = {0: Hopper(down_rounds=2 if spec.intermediate <= BLOCK else 1)}
    if spec.first_rows >= 1536 and spec.hidden <= _LONGEST_SORTED_ROW:
        by_load[128 if spec.first_rows >= 2048 else 256] = Hopper(sorts_input=True)
    return by_load


def _hopper_fp4(spec: LayerSpec) -> dict[int, Hopper]:
    """Short tiles are faster until many experts need two. An item should have six steps."""
    rounds = parts(6, parts(spec.intermediate, BLOCK))
    return {
        0: Hopper(rows=32, down_rounds=rounds, steps_to_claim=4),
        18: Hopper(down_rounds=rounds),
    }


def _few_tokens(spec: LayerSpec, busy: bool) -> FewTokens:
    """A token or two need many threads to fill the GPU. More tokens gain from fewer to sum over."""
    is_whole = spec.local_experts == spec.num_experts
    config = (_with_all_experts if is_whole else _with_some_experts)(spec, busy)
    return config._replace(
        gate_up=config.gate_up.within(spec.hidden // 16),
        down=config.down.within(config.places * spec.intermediate // 16),
    )


def _first_strips(spec: LayerSpec) -> Strips:
    if spec.format.element == "e2m1":  # Decoding leaves no time for a sum across many warps.
        return Strips(2, 32, 1) if spec.hidden <= 3072 else Strips(2, 64, 2)
    # Four warps only where none would be idle at the end of a row.
    return Strips(4, 128, 4) if spec.hidden % 2048 == 0 else Strips(2, 64, 2)


def _with_all_experts(spec: LayerSpec, busy: bool) -> FewTokens:
    runs = spec.routing.top_k * spec.intermediate // 16
    if busy:  # The loop is unrolled, and slows down beyond about five rounds.
        warps = min(max(power_of_two(parts(runs, 5 * 32)), 2), 8)
        second = Strips(8, 32 * warps, warps)
    else:
        second = Strips(8, 256, 8) if runs >= 256 else Strips(8 if runs > 128 else 4, 128, 4)
    return FewTokens(_first_strips(spec), second, spec.routing.top_k, tokens_first=True)


def _with_some_experts(spec: LayerSpec, busy: bool) -> FewTokens:
    """Many programs find no local expert, so there should be few. Others find several, and with
    `tokens_first` some of those would start last. It pays only where programs are large and quick.
    """
    top_k, first = spec.routing.top_k, _first_strips(spec)
    places = parts(top_k * spec.local_experts, spec.num_experts)
    is_fp4, has_long_rows = spec.format.element == "e2m1", spec.hidden >= 4096
    if not busy:
        first = first if is_fp4 or has_long_rows else Strips(4, 64, 2)
        second = Strips(8, 256, 8) if places * spec.intermediate >= 4096 else Strips(8, 128, 4)
        return FewTokens(first, second, places, tokens_first=False)
    if has_long_rows and first.warps == 4:
        return FewTokens(first, Strips(16, 128, 4), min(places + 1, top_k), tokens_first=True)
    first = first if is_fp4 and spec.hidden <= 2048 else Strips(4, 64, 2)
    return FewTokens(first, Strips(8, 64, 2), places, tokens_first=False)


def _fp8(spec: LayerSpec, capability: tuple[int, int]) -> dict[int, Grouped]:
    # A long sum needs more loads under way, and a short one more programs at once.
    is_wide = spec.intermediate >= 2048
    stages = 5 if is_wide else 3 if spec.intermediate > 256 else 2
    short = {
        0: Grouped(Tiles(16, 128, 4, 3), Tiles(16, 128, 4, stages)),
        10: Grouped(Tiles(32, 128, 4, 3), Tiles(32, 128, 4, 4 if is_wide else 2)),
    }
    # Only the data-centre GPUs have the shared memory for a fourth stage.
    stages = 4 if capability[0] in (9, 10) else 3
    most = power_of_two(parts(spec.hidden, BLOCK))
    return short | {
        load: Grouped(Tiles(64, 128, 8, stages), Tiles(64, 128, 4, stages, min(repeats, most)))
        for load, repeats in ((24, 4), (100, 8))
    }


def _microscaled(spec: LayerSpec, capability: tuple[int, int]) -> dict[int, Grouped]:
    """Both GEMMs have the same rows. Only the data-centre GPUs have the memory for 128 of them."""
    tiles = {0: (16, 128), 10: (32, 128), 24: (64, 64)}
    if capability[0] in (9, 10):
        tiles[100] = 128, 64
    packed = spec.format.values_per_byte

    def both(rows: int, size: int) -> Grouped:
        first, second = (Tiles(rows, width, 4, 3, depth=packed * size) for width in (64, 128))
        if spec.intermediate <= first.depth:  # In one step, nothing would overlap its loads.
            second = second._replace(depth=first.depth // 2, stages=4)
        return Grouped(first, second)

    return {load: both(*each) for load, each in tiles.items()}
