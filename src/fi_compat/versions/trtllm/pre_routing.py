"""Finds the cheapest way to give a build a choice of experts that is already made."""

import dataclasses
from collections.abc import Iterator

from fi_compat.features import Features
from fi_compat.spec import LayerSpec, round_up
from fi_compat.versions.assumptions import holds
from fi_compat.versions.trtllm.call_setup import FIRST_LATE, KEPT_LATE, CallSetup
from fi_compat.versions.trtllm.eras import Era, Shape, era_of, reads_logits_as_known
from fi_compat.versions.trtllm.kernels import Kernel, takes_choices

# 0.4.1 sorts 16 candidates per lane but fills them all only above 256 columns.
_SIGMOID_COLUMNS = 260
_SIGMOID_SHAPE = Shape(384, 8)


def cheapest(
    features: Features, spec: LayerSpec, kernel: Kernel, external_router: bool
) -> CallSetup | None:
    """`external_router`: the weights come from `spec.routing`, not from the caller."""
    setups = _setups(era_of(features, kernel), spec, kernel, external_router)
    return min(setups, key=lambda setup: (setup.calls, setup.rows), default=None)


def _setups(
    era: Era, spec: LayerSpec, kernel: Kernel, external_router: bool
) -> Iterator[CallSetup]:
    features, routing = era.features, spec.routing
    if takes_choices(features, kernel):
        yield from (_packed(spec, kernel, shape) for shape in era.shapes("Renormalize"))
        return
    if not reads_logits_as_known(features):
        return
    # These builds scale each input row by a routing weight, so a row may carry only one choice.
    one_per_row = kernel.weights_the_input and holds(features, "per-tensor-weights-on-input")
    positive = external_router and routing.score not in ("raw", "custom") and routing.scale > 0
    positive |= spec.hints.positive_weights

    def shapes(most_columns: int) -> Iterator[tuple[Shape, str]]:
        for shape in era.top_k_shapes(most_columns):
            if not (shape.exact and one_per_row):
                yield shape, "TopK"
        if era.takes_sigmoid_logits and not kernel.weights_the_input and positive:
            yield _SIGMOID_SHAPE, "DeepSeekV3"

    yield from (_synthetic(era, spec, kernel, *each) for each in shapes(FIRST_LATE))
    if positive and spec.local_experts == spec.num_experts and not spec.mapped:
        # What the kernel would lose of the late experts we can compute for block FP8 alone.
        can_add = kernel.block_scaled and not (spec.options or routing.weight_on_input)
        for shape, method in shapes(512 if can_add else FIRST_LATE + KEPT_LATE):
            setup = _all_local(_synthetic(era, spec, kernel, shape, method), spec)
            if setup.columns <= shape.columns and _seldom_leaves_out(setup):
                yield setup


def _seldom_leaves_out(setup: CallSetup) -> bool:
    """Spare columns are late too. With few choices, their picks leave no room for late experts."""
    return setup.most_late is None or (setup.rows == 1 and 2 * setup.most_late > setup.choices)


def _split(total: int, most: int, multiple: int = 1) -> tuple[int, int]:
    """Return the number and the size of the fewest even parts that are no larger than `most`."""
    parts = -(-total // (most // multiple * multiple))
    size = total if parts == 1 else round_up(-(-total // parts), multiple)
    return -(-total // size), size


def _rows(spec: LayerSpec, shape: Shape) -> tuple[int, int]:
    # A weight on the input makes a different input for each choice.
    return _split(spec.routing.top_k, 1 if spec.routing.weight_on_input else shape.top_k)


def _packed(spec: LayerSpec, kernel: Kernel, shape: Shape) -> CallSetup:
    rows, choices = _rows(spec, shape)
    # Slices start at multiples of 4 experts, which keeps their scales 16-byte aligned.
    calls, size = _split(spec.local_experts, shape.columns, 4)
    # Global ids, where they fit, let FlashInfer's tuner see how little of the load is local.
    is_global = spec.num_experts <= shape.columns
    columns = round_up(max(spec.num_experts if is_global else size, choices + 1), 4)
    offset = spec.expert_offset if is_global else 0
    # Renormalize leaves given weights alone on every build. DeepSeekV3 and Llama4 do not.
    return CallSetup(
        "packed", kernel, "Renormalize", columns, choices, choices, rows, size, calls, offset
    )


def _synthetic(era: Era, spec: LayerSpec, kernel: Kernel, shape: Shape, method: str) -> CallSetup:
    rows, choices = _rows(spec, shape)
    top_k = shape.top_k if shape.exact else choices
    calls, size = _split(spec.local_experts, shape.columns - top_k, 4)
    sigmoid = method == "DeepSeekV3"
    return CallSetup(
        "sigmoid-logits" if sigmoid else "topk-logits",
        kernel,
        method,
        columns=max(round_up(size + top_k, 4), _SIGMOID_COLUMNS if sigmoid else 0),
        top_k=top_k,
        choices=choices,
        rows=rows,
        slice_size=size,
        calls=calls,
        logits="bf16" if era.logits_type(method) == "either" else era.logits_type(method),
        groups=era.groups(method, None),
    )


def _all_local(setup: CallSetup, spec: LayerSpec) -> CallSetup:
    """Put all experts in one call, without the spare columns for other ranks' choices."""
    least = _SIGMOID_COLUMNS if setup.kind == "sigmoid-logits" else setup.top_k + 1
    columns = round_up(max(spec.num_experts + setup.top_k - setup.choices, least), 4)
    return dataclasses.replace(
        setup, columns=columns, slice_size=spec.num_experts, calls=1, all_local=True
    )
