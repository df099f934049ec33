"""One token's choice of experts, on the device. `selection.select` defines the arithmetic."""

import triton.language as tl
from triton.language.extra import libdevice

from fi_compat.kernels.common.language import Value, constexpr, device_function, power_of_two
from fi_compat.kernels.common.pointers import address_and_type, load_floats, load_integers
from fi_compat.routers import selection
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors, present

_TAKEN = tl.constexpr(-(2**31))
_SUM_FLOOR = tl.constexpr(selection.SUM_FLOOR)


PER_BATCH = (
    *("source", "source_type", "source_stride", "source_step"),
    *("given", "given_type", "given_stride", "given_step", "first_expert"),
)
"""A kernel's first arguments: the logits or ids, then any given weights. None may recompile it."""


def inputs(spec: LayerSpec, tensors: ExpertTensors, batch: Batch) -> tuple[object, ...]:
    """The values of PER_BATCH, and then the router's scale, its bias and the expert map."""
    source = present(batch.ids) if batch.logits is None else batch.logits
    first = *address_and_type(source), *source.stride()
    second = (
        first
        if batch.weights is None
        else (*address_and_type(batch.weights), *batch.weights.stride())
    )
    rest = spec.expert_offset, spec.routing.scale, tensors.router_bias, tensors.expert_map
    return *first, *second, *rest


def constants(spec: LayerSpec, batch: Batch) -> dict[str, object]:
    """The constant arguments that a kernel passes on to `choose`."""
    routing, given = spec.routing, batch.logits is None
    groups = routing.n_group if routing.grouped else 1
    return {
        "ROUTER": (
            "given" if given else routing.score,
            routing.bias or "none",
            routing.renormalize,
            groups,
            routing.topk_group,
            spec.num_experts // groups,
            power_of_two(groups),
            power_of_two(spec.num_experts // groups),
        ),
        "LOCAL": spec.local_experts,
        "K": routing.top_k,
        "K_WIDE": power_of_two(routing.top_k),
        "ON_INPUT": routing.weight_on_input,
    }


@device_function
def _ordered(bits: Value) -> Value:
    """Map a float's bits to an integer of the same order. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@device_function
def _key(score: Value) -> Value:
    # NaN ranks first, as in torch.sort, so that any row yields distinct ids.
    return tl.where(score != score, 0x7FFFFFFF, _ordered((score + 0.0).to(tl.int32, bitcast=True)))


@device_function
def _scores(logits: Value, SCORE: constexpr) -> Value:
    if SCORE == "softmax":
        powers = tl.exp(logits - tl.max(logits, 0))
        scores = powers / tl.sum(powers, 0)
    elif SCORE == "sqrt-softplus":
        # The logarithm of a sum near 1 has lost its digits, so there a series takes its place.
        rest = tl.exp(-tl.abs(logits))
        series = rest * (1 - rest * (0.5 - rest * (1 / 3 - rest * 0.25)))
        tail = tl.where(rest < 0.05, series, tl.log(1 + rest))
        scores = tl.sqrt(tl.where(logits < 0, 0.0, logits) + tail)
    else:
        # Bit for bit as PyTorch, since the last digit of a score can decide the last place.
        scores = tl.div_rn(tl.full(logits.shape, 1.0, tl.float32), 1 + libdevice.exp(-logits))
    return scores


@device_function
def _in_best_groups(
    ranking: Value, TWO_BEST: constexpr, GROUPS: constexpr, KEPT: constexpr
) -> Value:
    group, member = tl.arange(0, ranking.shape[0]), tl.arange(0, ranking.shape[1])
    rating, best = tl.max(ranking, 1, return_indices=True)
    if TWO_BEST:
        rating += tl.max(tl.where(member[None, :] == best[:, None], -float("inf"), ranking), 1)
    key = tl.where(group < GROUPS, _key(rating), _TAKEN)
    tied = (key[None, :] == key[:, None]) & (group[None, :] < group[:, None])
    return tl.sum(((key[None, :] > key[:, None]) | tied).to(tl.int32), 1) < KEPT


@device_function
def row_of(matrix: Value, token: Value, columns: Value, mask: Value, other: constexpr) -> Value:
    """`matrix` is an address, a type and two strides."""
    return load_floats(matrix[0], matrix[1], token * matrix[2] + columns * matrix[3], mask, other)


@device_function
def _route(
    logits: Value, token: Value, bias: Value, ROUTER: constexpr, K: constexpr, K_WIDE: constexpr
) -> Value:
    SCORE: constexpr = ROUTER[0]
    BIAS: constexpr = ROUTER[1]
    RENORMALIZE: constexpr = ROUTER[2]
    GROUPS: constexpr = ROUTER[3]
    KEPT: constexpr = ROUTER[4]
    SIZE: constexpr = ROUTER[5]
    GROUPS_WIDE: constexpr = ROUTER[6]
    SIZE_WIDE: constexpr = ROUTER[7]
    BY_SCORE: constexpr = BIAS == "scores" or (
        (SCORE == "sigmoid" and BIAS == "none") and GROUPS > 1
    )

    lane = tl.arange(0, GROUPS_WIDE * SIZE_WIDE)
    expert = lane // SIZE_WIDE * SIZE + lane % SIZE_WIDE if GROUPS > 1 else lane
    real = (lane % SIZE_WIDE < SIZE) & (lane < GROUPS * SIZE_WIDE)
    row = row_of(logits, token, expert, real, -float("inf"))
    if BIAS == "linear":
        row += tl.load(bias + expert, real, 0.0).to(tl.float32)
    ranking = _scores(row, SCORE) if BY_SCORE else row
    if BIAS != "none" and BIAS != "linear":
        ranking += tl.load(bias + expert, real, 0.0).to(tl.float32)
    if GROUPS > 1:
        groups = tl.reshape(tl.where(real, ranking, -float("inf")), (GROUPS_WIDE, SIZE_WIDE))
        kept = _in_best_groups(groups, SCORE == "sigmoid" and SIZE > 1, GROUPS, KEPT)
        ranking = tl.reshape(tl.where(kept[:, None], groups, -float("inf")), lane.shape)

    keys = tl.where(real, _key(ranking), _TAKEN)
    place = tl.arange(0, K_WIDE)
    ids, best_keys = tl.zeros((K_WIDE,), tl.int32), tl.zeros((K_WIDE,), tl.int32)
    for rank in range(K):
        best = tl.max(keys, 0)
        winner = tl.min(tl.where(keys == best, lane, GROUPS_WIDE * SIZE_WIDE), 0)
        keys = tl.where(lane == winner, _TAKEN, keys)
        ids = tl.where(place == rank, winner, ids)
        best_keys = tl.where(place == rank, best, best_keys)
    if GROUPS > 1:
        ids = ids // SIZE_WIDE * SIZE + ids % SIZE_WIDE

    if GROUPS > 1 or BIAS != "none":
        weights = row_of(logits, token, ids, place < K, 0.0)
        if BIAS == "linear":
            weights += tl.load(bias + ids).to(tl.float32)
    else:
        weights = _ordered(best_keys).to(tl.float32, bitcast=True)
    if SCORE == "softmax":
        among = tl.where(place < K, weights, -float("inf")) if RENORMALIZE else row
        top = tl.max(among, 0)
        weights = tl.exp(weights - top) / tl.sum(tl.exp(among - top), 0)
    elif SCORE != "raw":
        weights = tl.where(place < K, _scores(weights, SCORE), 0.0)
        if RENORMALIZE:
            weights /= tl.sum(weights, 0) + _SUM_FLOOR
    return ids, weights


@device_function
def choose(
    token: Value,
    source: Value,
    given: Value,
    first_expert: Value,
    scale: Value,
    bias: Value,
    expert_map: Value,
    ROUTER: constexpr,
    LOCAL: constexpr,
    K: constexpr,
    K_WIDE: constexpr,
    ON_INPUT: constexpr,
) -> Value:
    """Return local ids and weights, [K_WIDE]. A choice that is not to be run here is -1 and 0."""
    place = tl.arange(0, K_WIDE)
    if ROUTER[0] == "given":
        at = token * source[2] + place * source[3]
        ids = load_integers(source[0], source[1], at, place < K, -1)
        weights = row_of(given, token, place, place < K, 0.0)
    else:
        ids, weights = _route(source, token, bias, ROUTER, K, K_WIDE)
        weights *= scale
    MAPPED: constexpr = expert_map is not None
    if MAPPED:
        known = (place < K) & (ids >= 0) & (ids < ROUTER[3] * ROUTER[5])
        local = tl.load(expert_map + ids, known, -1)
    else:
        here = (place < K) & (ids >= first_expert) & (ids < first_expert + LOCAL)
        local = tl.where(here, ids - first_expert, -1).to(tl.int32)
    weights = tl.where(local >= 0, weights, 0.0)
    if (ROUTER[0] == "given" or MAPPED) and not ON_INPUT:
        # A local expert that is named twice runs once, with the sum of its weights.
        same = local[:, None] == local[None, :]
        repeated = tl.max((same & (place[None, :] < place[:, None])).to(tl.int32), 1) > 0
        weights = tl.where(repeated, 0.0, tl.sum(tl.where(same, weights[None, :], 0.0), 1))
        local = tl.where(repeated, -1, local)
    return local, weights
