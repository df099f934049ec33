"""Completes a call setup with its remedies, and with the batch sizes that follow from them."""

import dataclasses

from fi_compat.features import Features
from fi_compat.spec import BLOCK, LayerSpec, parts, round_up
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.defect import Call
from fi_compat.versions.trtllm.defects import affecting
from fi_compat.versions.trtllm.kernels import Kernel
from fi_compat.versions.trtllm.remedies import Action, Remedy

_MAX_GRID_TILES = 65_535
_SMALLEST_TILE, _LARGEST_TILE = 8, 128
_COLUMNS_OF_EVERY_BUILD = 128
_LEAST_BUFFER_BYTES = 128 * 1024


def with_remedies(call: Call) -> CallSetup:
    features, spec, setup, _ = call
    remedies = tuple(each.remedy for each in affecting(call, Action.MEND))
    rows = (_MAX_GRID_TILES - setup.columns) * _SMALLEST_TILE
    if Remedy.CHUNK_BY_ROWS in remedies:
        widest = max(2 * round_up(spec.intermediate, BLOCK), spec.hidden)
        rows = min(rows, 2**31 // widest - _LARGEST_TILE * setup.slice_size)
    max_tokens = max(1, rows // (setup.top_k * setup.rows))
    padded = padded_hidden(features, spec, setup.kernel)
    if Remedy.CHUNK_BY_INPUT in remedies:
        max_tokens = min(max_tokens, (2**31 - 1) // ((padded or spec.hidden) * setup.rows))
    if Remedy.UNPAIRED_TILES in remedies and not _lists_tactics(call):
        # Up to this load the launcher takes a narrow tile by itself.
        fewest = min(part.stop - part.start for part in setup.slices(spec))
        choices = 2 * setup.kernel.widest_unpaired_tile * fewest
        max_tokens = min(max_tokens, max(1, choices // (setup.top_k * setup.rows)))
        if setup.kind != "native" and _tokens_to_fill(spec, setup) > max_tokens:
            # Spare columns enlarge the buffers too, and add no load.
            setup = dataclasses.replace(setup, columns=max(setup.columns, _COLUMNS_OF_EVERY_BUILD))
    return dataclasses.replace(
        setup,
        remedies=remedies,
        min_tokens=_tokens_to_fill(spec, setup) if Remedy.REPEAT_TOKENS in remedies else 1,
        max_tokens=max_tokens,
        padded_hidden=padded,
    )


def _lists_tactics(call: Call) -> bool:
    """The per-tensor launcher cannot with llama4-no-kernel, nor on some builds without a gate."""
    is_sound = call.features.markers.get("llama4-no-kernel") is False and call.spec.activation.gated
    return is_sound or not call.setup.kernel.static_input


def padded_hidden(features: Features, spec: LayerSpec, kernel: Kernel) -> int:
    padded = round_up(spec.hidden, kernel.depth(features))
    can_pad = kernel.row_scaled and not spec.drop_in
    return padded if can_pad and padded > spec.hidden else 0


def _tokens_to_fill(spec: LayerSpec, setup: CallSetup) -> int:
    """The fewest tokens for which the per-tensor launcher allocates enough for both GEMMs' output.

    It reserves a tile for each choice until every expert has one, and then a row for each.
    """
    rows = parts(_LEAST_BUFFER_BYTES, 2 * min(spec.intermediate, spec.hidden))
    tiles = parts(rows, _SMALLEST_TILE)
    choices = min(tiles, setup.columns) + max(0, tiles - setup.columns) * _SMALLEST_TILE
    return parts(choices, setup.top_k * setup.rows)
