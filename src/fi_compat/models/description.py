"""A model's MoE layers, as its config.json describes them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from fi_compat.errors import InputError
from fi_compat.models import files
from fi_compat.models.families import FAMILIES, routing_of
from fi_compat.models.quantization import scheme_of
from fi_compat.models.section import Section
from fi_compat.spec import BLOCK, Format, LayerSpec, Routing, formats
from fi_compat.spec.formats import FormatName
from fi_compat.spec.layer import MOST_LAYERS

if TYPE_CHECKING:
    from torch import Tensor

    from fi_compat.routers import Router

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
OTHER_GATINGS = ("swiglu_limit", "swiglu_alpha", "mlp_gate_softcap", "mlp_up_softcap")
"""Config keys that make an activation differ from plain SwiGLU."""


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
    intermediate_size: int
    moe_layers: tuple[int, ...]
    format: FormatName | None
    """None for a checkpoint that is not quantised."""
    static_scales: bool
    _routing: Routing = field(repr=False)

    def router(self, bias: "Tensor | None" = None) -> "Router":
        """Build the model's router. `bias` is a layer's `e_score_correction_bias`."""
        from fi_compat import routers

        if (bias is None) != (self._routing.bias is None):
            raise InputError(
                f"{self.model_type} routes with a bias; pass the layer's e_score_correction_bias."
                if bias is None
                else f"bias is given, but {self.model_type} routes without one."
            )
        return routers.build(self._routing, bias)


def spec_of(model: ModelDescription) -> LayerSpec:
    experts, sizes = model.num_experts, (model.hidden_size, model.intermediate_size)
    format = formats.named(model.format) if model.format else default_format(*sizes)
    return LayerSpec(format, experts, experts, 0, *sizes, model._routing, model.static_scales)


def default_format(hidden: int, intermediate: int) -> Format:
    """What float weights are quantised to, unless the caller says."""
    return formats.PER_CHANNEL_FP8 if hidden % BLOCK or intermediate % BLOCK else formats.BLOCK_FP8


def describe_model(
    source: str | os.PathLike[str] | Mapping[str, object] | _Config, *, revision: str | None = None
) -> ModelDescription:
    """Describe a model from a config file, a folder, a hub id, a dict or a transformers config."""
    if not isinstance(source, Mapping | _Config):
        return describe_folder(files.locate(source, revision))
    if revision is not None:
        raise InputError(f"revision is {revision!r}, but only hub ids take one.")
    values = source if isinstance(source, Mapping) else source.to_dict()
    return _describe(Section(values, "config"), None)


def describe_folder(folder: files.Folder) -> ModelDescription:
    return _describe(Section(files.read_json(folder.config), str(folder.config)), folder)


def _describe(top: Section, folder: files.Folder | None) -> ModelDescription:
    nesting = [top]
    for key in ("thinker_config", "text_config"):
        if key in nesting[-1]:
            nesting.append(nesting[-1].section(key))
    config = nesting[-1]
    experts = _expert_count(config)
    model_type = _model_type(nesting)
    for key in ("hidden_act", "hidden_activation"):
        config.absent_or(key, "silu", "swish", because="only SwiGLU experts (silu) are supported")
    for key in OTHER_GATINGS:
        config.absent_or(key, because="only plain SwiGLU experts are supported")

    routing, layers = routing_of(config, model_type, experts), _moe_layers(config)
    quantization = _quantization(nesting, folder)
    scheme = quantization and scheme_of(quantization, layers)
    return ModelDescription(
        model_type,
        experts,
        routing.top_k,
        config.integer("hidden_size"),
        config.integer(FAMILIES[model_type].width_key),
        layers,
        scheme.format.name if scheme else None,
        bool(scheme and scheme.static),
        routing,
    )


def _expert_count(config: Section) -> int:
    counts = {key: config.integer(key, least=0) for key in _EXPERT_COUNTS if key in config}
    key, count = next(iter(counts.items()), (_EXPERT_COUNTS[0], 0))
    for other, value in counts.items():
        if value != count:
            raise config.error(key, f"{other} is {value}, and the two must agree")
    if not count:
        others = "" if counts else f"so are {' and '.join(_EXPERT_COUNTS[1:])}, and "
        raise config.refusal(key, f"{others}a dense model has no experts to run")
    return count


def _model_type(nesting: list[Section]) -> str:
    config = next((each for each in reversed(nesting) if each.values.get("model_type")), nesting[0])
    model_type = config.word("model_type").removesuffix("_text")
    if model_type not in FAMILIES:
        raise config.refusal(
            "model_type",
            f"its routing is not known. Build the router yourself, or use one of: "
            f"{', '.join(FAMILIES)}",
        )
    return model_type


def _moe_layers(config: Section) -> tuple[int, ...]:
    layers = range(config.integer("num_hidden_layers", 0, least=0, most=MOST_LAYERS))
    for key in ("mlp_layer_types", "moe_layers", "mlp_only_layers"):
        if len(config.items(key)) > MOST_LAYERS:
            raise config.error(key, f"that is over the limit of {MOST_LAYERS} layers")
    if "mlp_layer_types" in config:
        kinds = config.items("mlp_layer_types")
        return tuple(layer for layer, kind in enumerate(kinds) if kind == "sparse")
    if "moe_layers" in config:
        return tuple(layer for layer in layers if layer in config.items("moe_layers"))
    step = config.integer("decoder_sparse_step", config.integer("interleave_moe_layer_step", 1))
    return tuple(
        layer
        for layer in layers[config.integer("first_k_dense_replace", 0, least=0) :]
        if (layer + 1) % step == 0
        and layer % config.integer("moe_layer_freq", 1) == 0
        and layer not in config.items("mlp_only_layers")
    )


def _quantization(nesting: list[Section], folder: files.Folder | None) -> Section | None:
    for config in nesting:
        for key in ("quantization_config", "compression_config"):
            if config.values.get(key):
                return config.section(key)
    path = folder.find("hf_quant_config.json") if folder else None
    return Section(files.read_json(path), str(path)) if path else None
