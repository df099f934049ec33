"""A model's MoE layers, as its config.json describes them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from fi_compat.errors import InputError, UnsupportedModelError
from fi_compat.models import arithmetic, files, keys, layers, nesting, refusals
from fi_compat.models.families import FAMILIES, UNSUPPORTED, Family
from fi_compat.models.quantization import Quantization, Scheme
from fi_compat.models.section import Section
from fi_compat.spec import BLOCK, Format, LayerSpec, Routing, formats
from fi_compat.spec.activations import BIASES, SWIGLU, Activation, terms_of
from fi_compat.spec.formats import FormatName

if TYPE_CHECKING:
    from torch import Tensor

    from fi_compat.routers import Router


@runtime_checkable
class _Config(Protocol):
    def to_dict(self) -> Mapping[str, object]: ...


@dataclass(frozen=True)
class ModelDescription:
    """A model's routed experts. Made by `describe_model`."""

    model_type: str
    num_experts: int
    top_k: int
    hidden_size: int
    """Of the experts' input and output. In a latent MoE it is less than the model's."""
    intermediate_size: int
    moe_layers: tuple[int, ...]
    format: FormatName | None
    """That of most layers. None for a checkpoint that is not quantised."""
    static_scales: bool
    _routing: Routing = field(repr=False)
    activation: Activation = SWIGLU
    hash_layers: tuple[int, ...] = ()
    """Those of `moe_layers` that take a `HashRouter` in place of `router()`."""

    def router(self, bias: "Tensor | None" = None) -> "Router":
        """Build the model's router. `bias` is a layer's `e_score_correction_bias`."""
        from fi_compat import routers

        if (bias is None) != (self._routing.bias is None):
            name = "gate bias" if self._routing.bias == "linear" else "e_score_correction_bias"
            raise InputError(
                f"{self.model_type} routes with a bias; pass the layer's {name}."
                if bias is None
                else f"bias is given, but {self.model_type} routes without one."
            )
        return routers.build(self._routing, bias)


@dataclass(frozen=True)
class Model:
    """A description, with what loading and planning need besides."""

    described: ModelDescription
    routing: Routing
    family: Family
    gate_width: int
    depth: int
    """The number of layers, not counting those for multi-token prediction."""
    quantization: Quantization
    schemes: tuple[Scheme, ...]
    """Those of the layers, the commonest first. Empty if none is quantised."""

    def specs(self, schemes: tuple[Scheme, ...] = ()) -> list[LayerSpec]:
        """One for each of its formats, or of these."""
        model = self.described
        experts, sizes = model.num_experts, (model.hidden_size, model.intermediate_size)
        terms = frozenset((*terms_of(model.activation), *BIASES * self.family.expert_biases))
        return [
            LayerSpec(
                format, experts, experts, 0, *sizes, self.routing, static,
                activation=type(model.activation), terms=terms,
            )
            for format, static in schemes or self.schemes or [Scheme(default_format(*sizes))]
        ]  # fmt: skip


def default_format(hidden: int, intermediate: int) -> Format:
    """What float weights are quantised to, unless the caller says."""
    return formats.PER_CHANNEL_FP8 if hidden % BLOCK or intermediate % BLOCK else formats.BLOCK_FP8


def describe_model(
    source: str | os.PathLike[str] | Mapping[str, object] | _Config, *, revision: str | None = None
) -> ModelDescription:
    """Describe a model from a config file, a folder, a hub id, a dict or a transformers config."""
    if not isinstance(source, Mapping | _Config):
        return in_folder(files.locate(source, revision)).described
    if revision is not None:
        raise InputError(f"revision is {revision!r}, but only hub ids take one.")
    values = source if isinstance(source, Mapping) else source.to_dict()
    return _read(Section(values, "config"), None).described


def in_folder(folder: files.Folder) -> Model:
    return _read(Section(files.read_json(folder.config), str(folder.config)), folder)


def _read(top: Section, folder: files.Folder | None) -> Model:
    sections = nesting.sections(top)
    typed, name = nesting.model_type(sections)
    family = FAMILIES.get(name)
    config = keys.respelled(sections[-1], family.keys if family else {})
    if name not in UNSUPPORTED:
        refusals.check_has_experts(config, family)
    if family:
        family = arithmetic.variant(config, family)

    lacking = refusals.of_arithmetic(config, typed, name, family)
    moe_layers = layers.with_experts(config) if family else ()
    quantization = Quantization.of(sections, folder)
    try:
        schemes = quantization.schemes(moe_layers)
    except UnsupportedModelError as refusal:
        lacking["format"] = [refusal]
    if lacking or family is None:
        raise refusals.joined(top.origin, name, lacking)

    config = arithmetic.completed(config, family, name)
    experts, gate_width = config.integer(keys.EXPERTS), config.integer("hidden_size")
    routing = arithmetic.routing_of(config, family, experts)
    described = ModelDescription(
        name,
        experts,
        routing.top_k,
        config.integer(keys.LATENT, gate_width),
        config.integer(keys.WIDTH),
        moe_layers,
        schemes[0].format.name if schemes else None,
        bool(schemes and schemes[0].static),
        routing,
        arithmetic.activation_of(config, family),
        layers.hashed(config, moe_layers) if family.hash_layers else (),
    )
    depth = config.integer("num_hidden_layers", 0, least=0)
    return Model(described, routing, family, gate_width, depth, quantization, schemes)
