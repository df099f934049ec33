"""What `rebind()` puts in the place of the installed build's `cutlass_fused_moe`."""

import functools
import inspect
from collections.abc import Callable

from torch.compiler import is_compiling

from fi_compat.fused_moe import compiled
from fi_compat.fused_moe.cutlass import layers
from fi_compat.fused_moe.rebound import Build
from fi_compat.versions.library import MoeFunction


def standing_in(ours: Callable[..., object], theirs: MoeFunction) -> Callable[..., object]:
    """It shows the signature of `theirs`. What only a newer build knows goes on to FlashInfer."""
    build, by_name = Build(ours, theirs), inspect.unwrap(ours)
    parameters = inspect.signature(ours).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    @functools.wraps(theirs)
    def rebound(*args: object, **kwargs: object) -> object:
        given = build.named(args, kwargs) if args else kwargs
        if is_compiling() and compiled.can_trace(given):
            return compiled.call(ours.__name__, given, rebound=True)
        call, newer = build.in_our_terms(given)
        return (
            layers.call({**defaults, **call, **newer}, tuple(newer)) if newer else by_name(**call)
        )

    return rebound
