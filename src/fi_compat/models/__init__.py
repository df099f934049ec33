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
    "describe_model",
    "for_command_line",
    "named",
    "register_family",
    "resolve",
]


def resolve(text: str) -> dict[str, LayerSpec]:
    """Return the layers of a built-in name, a file, a folder or a hub id, by a name to show.

    A model whose layers differ in format has one for each, the commonest under its plain name.
    """
    looks_like_a_path = os.path.basename(text) != text or text.lower().endswith(".json")
    if text.lower() in MODELS or not (looks_like_a_path or os.path.exists(text)):
        return {text.lower(): named(text)}
    usual, *others = for_command_line(text).specs()
    return {text: usual} | {f"{text} ({each.format.title} layers)": each for each in others}


def for_command_line(source: str) -> Model:
    """A refusal here offers nothing that only Python can do."""
    try:
        return in_folder(files.locate(source))
    except UnsupportedModelError as refusal:
        raise UnsupportedModelError(refusal.reason) from None
