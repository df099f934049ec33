"""The variables that steer the drop-in functions, whose signatures have no room for that."""

import os

from fi_compat.backends.registry import BACKENDS
from fi_compat.errors import unknown_name

BACKEND, ROUTING = "FI_COMPAT_BACKEND", "FI_COMPAT_ROUTING"


def backend() -> str:
    return _one_of(BACKEND, "auto", *BACKENDS)


def routing(is_pre_routed: bool) -> str:
    routings = dict.fromkeys(name for each in BACKENDS.values() for name in each.routings)
    named = _one_of(ROUTING, "auto", *routings)
    return "auto" if is_pre_routed else named


def _one_of(variable: str, *known: str) -> str:
    if (value := os.environ.get(variable) or "auto") not in known:
        raise unknown_name(variable, value, known)
    return value
