"""Models: the built-in ones by name, and any other from its config.json. Imports no torch."""

import os

from fi_compat.models.built_in import MODELS, named
from fi_compat.models.description import ModelDescription, describe_model, spec_of
from fi_compat.spec import LayerSpec

__all__ = ["MODELS", "ModelDescription", "describe_model", "named", "resolve", "spec_of"]


def resolve(text: str) -> tuple[str, LayerSpec]:
    """Return a name to show and the layer, for a built-in name, a file, a folder or a hub id."""
    looks_like_a_path = os.path.basename(text) != text or text.lower().endswith(".json")
    if text.lower() in MODELS or not (looks_like_a_path or os.path.exists(text)):
        return text.lower(), named(text)
    return text, spec_of(describe_model(text))
