"""A model's MoE layers, as its config.json describes them."""

import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from fi_compat.errors import InputError, UnsupportedModelError, shown
from fi_compat.models import arithmetic, files, keys, layers, nesting, refusals
from fi_compat.models.families import FAMILIES, UNSUPPORTED, Family
from fi_compat.models.quantization import Place, Quantization, Scheme
from fi_compat.models.section import Section
from fi_compat.spec import BLOCK, Format, LayerSpec, Routing, formats
from fi_compat.spec.activations import BIASES, Activation, terms_of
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
    _activations: arithmetic.Activations = field(repr=False)
    activation: Activation | None
    """That of all MoE layers. None where they differ, and `activation_of` must be asked."""
    hash_layers: tuple[int, ...] = ()
    """Those of `moe_layers` that take a `HashRouter` in place of `router()`."""

    def activation_of(self, layer: int) -> Activation:
        """One layer's activation. The first MTP layer's number is `num_hidden_layers`."""
        if isinstance(layer, bool) or not isinstance(layer, Integral) or layer < 0:
            raise InputError(f"layer is {shown(layer)}; expected an integer of at least 0.")
        return self._activations.of(layer)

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
    activations: arithmetic.Activations
    family: Family
    gate_width: int
    depth: int
    """The number of layers, not counting those for multi-token prediction."""
    quantization: Quantization
    schemes: tuple[Scheme, ...]
    """Those of the layers, the commonest first. Empty if none is quantised."""

    def specs(self, found: Mapping[int, Scheme] | None = None) -> list[LayerSpec]:
        """One for each kind of layer, the commonest first.

        `found` has each layer's format as its tensors show it, in place of the config's word.
        """
        model = self.described
        sizes, layers = (model.hidden_size, model.intermediate_size), model.moe_layers
        usual = self.schemes[0] if self.schemes else Scheme(default_format(*sizes))
        if not found and self.schemes:
            found = {n: each for n in layers if (each := self.quantization.scheme(Place(n)))}
        schemes = found or dict.fromkeys(layers, usual)
        kinds = [(scheme, self.activations.of(layer)) for layer, scheme in schemes.items()]
        counts = Counter(self._spec(*each) for each in kinds or [(usual, self.activations.usual)])
        return [spec for spec, _ in counts.most_common()]

    def _spec(self, scheme: Scheme, activation: Activation) -> LayerSpec:
        model, experts = self.described, self.described.num_experts
        terms = frozenset((*terms_of(activation), *BIASES * self.family.expert_biases))
        return LayerSpec(
            scheme.format, experts, experts, 0, model.hidden_size, model.intermediate_size,
            self.routing, scheme.static, activation=type(activation), terms=terms,
        )  # fmt: skip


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


def in_folder(folder: files.Folder, mtp: bool = False) -> Model:
    """With `mtp`, the experts and the routing are those of the MTP layers."""
    return _read(Section(files.read_json(folder.config), str(folder.config)), folder, mtp)


def _read(top: Section, folder: files.Folder | None, mtp: bool = False) -> Model:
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
    if mtp:
        config = keys.replaced(config, family.mtp_keys)
    experts, gate_width = config.integer(keys.EXPERTS), config.integer("hidden_size")
    routing = arithmetic.routing_of(config, family, experts)
    activations = arithmetic.activations_of(config, family)
    first, *others = activations.among(moe_layers)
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
        activations,
        None if others else first,
        layers.hashed(config, moe_layers) if family.hash_layers else (),
    )
    depth = config.integer("num_hidden_layers", 0, least=0)
    return Model(described, routing, activations, family, gate_width, depth, quantization, schemes)
