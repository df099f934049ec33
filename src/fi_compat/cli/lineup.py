"""The models that a command is asked about, as --model, --format, --tp and --ep describe them."""

import argparse
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from fi_compat import models
from fi_compat.cli.document import Section
from fi_compat.errors import InputError, UnsupportedModelError
from fi_compat.spec import Format, LayerSpec, formats, sharding

CANNOT_RUN = "cannot run"


class Lineup(NamedTuple):
    """Both are by the name that a model is shown under."""

    specs: dict[str, LayerSpec]
    """The first rank's share of each layer, which no other rank's exceeds."""
    refused: dict[str, str]
    """Why fi_compat cannot run a model, on any build."""

    def refusals(self) -> Section:
        return Section("Models that fi_compat cannot run", [*self.refused.values()])

    def refused_json(self) -> list[dict[str, Any]]:
        return [{"name": name, "reason": reason} for name, reason in self.refused.items()]


def read(options: argparse.Namespace) -> Lineup:
    """A refusal is raised only where it hides no other model."""
    format = None if options.format is None else formats.named(options.format)
    whole, refused = {}, {}
    for text in options.model or models.MODELS:
        try:
            for name, spec in models.resolve(text).items():
                whole[name] = _in_format(name, spec, format) if format else spec
        except UnsupportedModelError as refusal:
            refused[text] = str(refusal)
    if not whole:
        raise UnsupportedModelError(" ".join(refused.values()))
    return Lineup(shares(options, whole), refused)


def shares(options: argparse.Namespace, whole: Mapping[str, LayerSpec]) -> dict[str, LayerSpec]:
    found = {}
    for name, spec in whole.items():
        try:
            found[name] = sharding.shard(spec, tp_size=options.tp, ep_size=options.ep)
        except InputError as error:
            raise InputError(f"{name} with --tp {options.tp} --ep {options.ep}: {error}") from error
    return found


def _in_format(name: str, spec: LayerSpec, format: Format) -> LayerSpec:
    """Where the format can have calibrated scales, the weights are taken to have them."""
    unit = format.weight_scale.columns or 1
    if spec.hidden % unit or spec.intermediate % unit:
        raise UnsupportedModelError(
            f"{name}: {format.title} needs sizes that are multiples of {unit}, and these experts "
            f"are {spec.hidden} x {spec.intermediate}."
        )
    return dataclasses.replace(spec, format=format, static_scales=format.calibrated)
