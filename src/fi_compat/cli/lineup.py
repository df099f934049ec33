"""The models that a command is asked about, as --model, --format, --tp and --ep describe them."""

import argparse
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fi_compat import models
from fi_compat.checkpoints import survey, tensors
from fi_compat.cli.document import Section
from fi_compat.errors import InputError, UnsupportedModelError
from fi_compat.features import Table
from fi_compat.models import files
from fi_compat.spec import Format, LayerSpec, formats, sharding

CANNOT_RUN = "cannot run"
_MOST_FAULTS = 5


class Lineup(NamedTuple):
    """The first two are by the name that a model is shown under."""

    specs: dict[str, LayerSpec]
    """The first rank's share of each layer, which no other rank's exceeds."""
    refused: dict[str, str]
    """Why fi_compat cannot run a model, on any build."""
    faults: Sequence[str] = ()
    """What lies in a checkpoint's folder, or does not, and would stop its load."""
    remarks: Sequence[str] = ()
    given_as: Mapping[str, str] = Table()
    """For each of `specs`, the word after --model that it came from."""

    def refusals(self) -> Section:
        return Section("Models that fi_compat cannot run", [*self.refused.values()])

    def refused_json(self) -> list[dict[str, Any]]:
        return [{"name": name, "reason": reason} for name, reason in self.refused.items()]


def read(options: argparse.Namespace) -> Lineup:
    """A refusal is raised only where it hides no other model."""
    format = None if options.format is None else formats.named(options.format)
    whole, refused, faults, remarks = {}, {}, list[str](), list[str]()
    given_as = {}
    for text in options.model or models.MODELS:
        try:
            is_folder = not models.is_a_name(text) and os.path.isdir(os.path.expanduser(text))
            found = _surveyed(text, faults, remarks) if is_folder and not format else None
            for name, spec in (found or models.resolve(text)).items():
                whole[name] = _in_format(name, spec, format) if format else spec
                given_as[name] = text
        except UnsupportedModelError as refusal:
            refused[text] = str(refusal)
    if not whole:
        raise UnsupportedModelError(" ".join(refused.values()))
    return Lineup(shares(options, whole), refused, faults, remarks, given_as)


def shares(options: argparse.Namespace, whole: Mapping[str, LayerSpec]) -> dict[str, LayerSpec]:
    found = {}
    for name, spec in whole.items():
        try:
            found[name] = sharding.shard(spec, tp_size=options.tp, ep_size=options.ep)
        except InputError as error:
            raise InputError(f"{name} with --tp {options.tp} --ep {options.ep}: {error}") from error
    return found


def _surveyed(text: str, faults: list[str], remarks: list[str]) -> dict[str, LayerSpec]:
    """A folder's layers as its tensors show them, which may differ from its config."""
    model, folder = models.for_command_line(text), files.locate(text)
    if not tensors.has_weights(folder):
        remarks.append(f"{text} holds no safetensors files, so only its config is judged.")
        return models.by_name(text, model.specs())
    found = survey.of(folder, model)
    faults += found.faults[:_MOST_FAULTS]
    if more := len(found.faults[_MOST_FAULTS:]):
        faults.append(f"{text} has {more} more shards or layers that cannot be loaded.")
    if not model.described.moe_layers:
        remarks.append(f"{text}'s config names no MoE layer, so its tensors are not judged.")
    remarks += found.warnings
    return models.by_name(text, model.specs(found.schemes))


def _in_format(name: str, spec: LayerSpec, format: Format) -> LayerSpec:
    """Where the format can have calibrated scales, the weights are taken to have them."""
    unit = format.weight_scale.columns or 1
    if spec.hidden % unit or spec.intermediate % unit:
        raise UnsupportedModelError(
            f"{name}: {format.title} needs sizes that are multiples of {unit}, and these experts "
            f"are {spec.hidden} x {spec.intermediate}."
        )
    return dataclasses.replace(spec, format=format, static_scales=format.calibrated)
