"""One place where an engine chooses between FlashInfer and something else."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fi_compat.engines.deployment import Deployment, Layer
from fi_compat.engines.source import Source
from fi_compat.engines.uses import Place, Use, uses_at
from fi_compat.versions.defect import DefectRecord


class Lever(NamedTuple):
    """Text in one of the engine's files, which shows that the plug-in can still steer it."""

    file: str
    text: str


@dataclass(frozen=True)
class Decision:
    part: str
    places: tuple[Place, ...]
    """What runs if the engine takes FlashInfer, in the order in which it would fail."""
    is_default: Callable[[Deployment, Source], bool]
    """Would this engine take FlashInfer, on a build that has everything?"""
    fallback: str | None
    """The engine's own next choice. None if it has none."""
    levers: tuple[Lever, ...] | None = ()
    """Any one of them is enough. None where the plug-in changes FlashInfer, and not the engine."""
    way_out: str | None = None
    """The setting that avoids FlashInfer here without the plug-in."""
    named_by: Mapping[str, tuple[str, ...]] = field(default_factory=dict, hash=False)
    """The settings, and their values in lower case, with which a user asks for FlashInfer."""
    layer: Layer | None = None
    """The kind of layer that a model must have for this to matter."""
    is_adapted: bool = False
    """The plug-in makes the calls fit, so FlashInfer stays. `fallback` then says how."""
    signpost: str | None = None
    """A pattern that finds the calls, in an engine that has moved them out of `places`."""
    only_if: Callable[[Deployment, Source], bool] = lambda deployment, engine: True
    """What else must hold for this to matter, by default or by name."""
    spoiled_by: DefectRecord | None = None
    """A defect with no remedy. A build that has it does not fit, although the calls bind."""

    def applies(self, deployment: Deployment, engine: Source) -> bool:
        """Would this deployment take FlashInfer here, on a build that has everything?"""
        has_layer = self.layer is None or self.layer in deployment.layers
        is_taken = self.named_in(deployment) or self.is_default(deployment, engine)
        return has_layer and bool(is_taken) and self.only_if(deployment, engine)

    def named_in(self, deployment: Deployment) -> str | None:
        """Return the setting with which the user has asked for FlashInfer here."""
        for name, values in self.named_by.items():
            if (value := deployment.settings.get(name, "").strip()).lower() in values:
                return f"{name}={value}"
        return None

    def uses(self, engine: Source) -> list[Use]:
        places, texts = self.places, (engine.text(place.file) or "" for place in self.places)
        if self.signpost and not any(re.search(self.signpost, text) for text in texts):
            places += tuple(Place(file) for file in engine.files_with(self.signpost))
        return [use for place in places for use in uses_at(engine, place)]

    def can_be_steered(self, engine: Source) -> bool:
        if self.levers is None:
            return True
        return any(lever.text in (engine.text(lever.file) or "") for lever in self.levers)
