"""The remedies that do not depend on routing, for a call that goes to FlashInfer as it is."""

import functools
import inspect
from collections.abc import Sequence

from torch import Tensor

from fi_compat.features import Features
from fi_compat.versions.assumptions import holds
from fi_compat.versions.library import MoeFunction
from fi_compat.versions.trtllm import route_map
from fi_compat.versions.trtllm.call_setup import CallSetup
from fi_compat.versions.trtllm.remedies import Remedy
from fi_compat.versions.trtllm.tactics import Guard
from fi_compat.versions.trtllm.tiles import STATIC_TILE, TileRule

REMEDIES = frozenset(
    {Remedy.NO_TILE_64, Remedy.NO_TILE_192, Remedy.UNPAIRED_TILES, Remedy.SPARE_ELEMENT}
)
"""Those that `guarded` applies."""


def guarded(features: Features, setup: CallSetup, function: MoeFunction) -> MoeFunction:
    """`setup` describes the call, and has been mended."""
    if REMEDIES.isdisjoint(setup.remedies):
        return function
    rule = TileRule.of(setup.remedies, setup.kernel)
    lengthens_map = Remedy.SPARE_ELEMENT in setup.remedies
    guard = Guard(rule, lengthens_map)

    def call(*leading: object, **arguments: object) -> Tensor | Sequence[Tensor]:
        if not holds(features, "tile-argument-used"):
            return guard.run(setup.columns, functools.partial(function, *leading, **arguments))
        bound = inspect.signature(function).bind(*leading, **arguments)
        if bound.arguments.get("tile_tokens_dim") == STATIC_TILE and not rule.allows(STATIC_TILE):
            bound.arguments["tile_tokens_dim"] = STATIC_TILE // 2
        with route_map.lengthened(lengthens_map):
            return function(*bound.args, **bound.kwargs)

    return call
