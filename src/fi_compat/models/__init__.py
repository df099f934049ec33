"""Models: the built-in ones by name, and any other from its config.json. Imports no torch."""

import os

from fi_compat.errors import UnsupportedModelError
from fi_compat.models import files
from fi_compat.models.built_in import MODELS, named
from fi_compat.models.description import Model, ModelDescription, describe_model, in_folder
from fi_compat.models.registration import register_family
from fi_compat.spec import LayerSpec

__all__ = [
    "MODELS",
    "ModelDescription",
    "by_name",
    "describe_model",
    "for_command_line",
    "is_a_name",
    "named",
    "register_family",
    "resolve",
]


def resolve(text: str) -> dict[str, LayerSpec]:
    """Return the layers of a built-in name, a file, a folder or a hub id, by a name to show.

    A model whose layers differ in format or activation has one for each kind, the commonest
    under its plain name.
    """
    if is_a_name(text):
        return {text.lower(): named(text)}
    return by_name(text, for_command_line(text).specs())


def is_a_name(text: str) -> bool:
    looks_like_a_path = os.path.basename(text) != text or text.lower().endswith(".json")
    return text.lower() in MODELS or not (looks_like_a_path or os.path.exists(text))


def by_name(text: str, specs: list[LayerSpec]) -> dict[str, LayerSpec]:
    """Name each kind of layer but the first by what sets it apart."""
    usual, *others = specs
    found = {text: usual}
    for each in others:
        traits = []
        if (each.format, each.static_scales) != (usual.format, usual.static_scales):
            if len({other.static_scales for other in specs if other.format is each.format}) > 1:
                traits.append("calibrated" if each.static_scales else "weight-only")
            traits.append(each.format.title)
        if each.activation is not usual.activation:
            traits.append(each.activation.__name__)
        found[f"{text} ({' '.join(traits)} layers)"] = each
    return found


def for_command_line(source: str) -> Model:
    """A refusal here offers nothing that only Python can do."""
    try:
        return in_folder(files.locate(source))
    except UnsupportedModelError as refusal:
        raise UnsupportedModelError(refusal.reason) from None
