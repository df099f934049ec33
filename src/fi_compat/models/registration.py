"""`register_family`: users' own lines in the table of families."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from fi_compat.errors import InputError, unknown_name
from fi_compat.models.families import BUILT_IN, FAMILIES, UNSUPPORTED
from fi_compat.models.keys import SCORE, SPELLINGS

_Value = TypeVar("_Value")


def register_family(
    model_type: str,
    *,
    like: str,
    keys: Mapping[str, str] | None = None,
    values: Mapping[str, object] | None = None,
) -> None:
    """Let `describe_model` and `load_layer` take `model_type`, which computes as `like` does.

    `keys` maps our config keys to the model's own spellings, and `values` gives those that its
    configs leave out. A key in either is followed, even if `like` has only one value for it.
    """
    if not isinstance(model_type, str) or not model_type:
        raise InputError(f"model_type is {model_type!r}; expected the string in config.json.")
    name = model_type.lower().removesuffix("_text")
    if name in BUILT_IN or name in UNSUPPORTED:
        raise InputError(f"model_type is {model_type!r}, which is known and cannot be redefined.")
    if not isinstance(like, str) or like not in FAMILIES:
        raise unknown_name("family", like, FAMILIES)
    keys, values = _checked("keys", keys), _checked("values", values)
    for key, spelling in keys.items():
        if not isinstance(spelling, str):
            raise InputError(f"keys[{key!r}] is {spelling!r}; expected the name of a config key.")

    family = FAMILIES[like].reading(*keys, *values).given(**values)
    FAMILIES[name] = replace(family, keys={**family.keys, **keys})


def _checked(argument: str, given: Mapping[str, _Value] | None) -> Mapping[str, _Value]:
    if not isinstance(given, Mapping | None):
        raise InputError(f"{argument} is a {type(given).__name__}; expected a dict.")
    for key in given or ():
        if key == SCORE:
            raise InputError(f"{argument} has {SCORE}; choose it by naming a family in like=.")
        if key not in SPELLINGS:
            raise unknown_name(f"key in {argument},", key, sorted(SPELLINGS.keys() - {SCORE}))
    return given or {}
