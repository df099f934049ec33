"""Puts the drop-in functions in the place of FlashInfer's, for code that cannot be edited."""

import enum
import functools
import logging
from collections.abc import Callable
from typing import Any

import wrapt

_log = logging.getLogger(__name__)


def rebind() -> None:
    """Make FlashInfer's FP8, FP4 and CUTLASS MoE functions ours, in every module of this process.

    The functions and enums that the build lacks are added. This does not import FlashInfer, which
    would start CUDA: it takes effect at that import, or at once if that is past. A second call
    changes nothing.
    """
    wrapt.register_post_import_hook(lambda flashinfer: rebind_now(), "flashinfer")


def rebind_now() -> None:
    from fi_compat import features, fused_moe
    from fi_compat.versions import library
    from fi_compat.versions.patches import exports

    if library.originals:
        return
    for name in fused_moe.__all__:
        ours = getattr(fused_moe, name)
        if isinstance(ours, enum.EnumMeta):
            exports.add_enum(ours)  # type: ignore[arg-type]
        elif ours is not fused_moe.replan:
            exports.replace_function(name, functools.partial(_replacement, ours))
    exports.add_layout_helpers()
    _log.info(
        "FlashInfer %s's FP8, FP4 and CUTLASS MoE calls go through fi_compat.",
        features.probe().version,
    )


def _replacement(ours: Callable[..., Any], original: Any) -> Any:
    from fi_compat.fused_moe import cutlass_fused_moe, rebound
    from fi_compat.fused_moe.cutlass import rebound as cutlass

    if original is None:
        return ours
    return (cutlass if ours is cutlass_fused_moe else rebound).standing_in(ours, original)
