"""Which of a model's layers have experts. Publishers say that in a dozen ways."""

from fi_compat.models.section import Section
from fi_compat.spec.layer import MOST_LAYERS

_KINDS_WITH_EXPERTS = "sparse", "moe", "hash_moe", "E"
_FIRST = "first_k_dense_replace", "num_dense_layers", "moe_layer_start_index"
_STEP = "decoder_sparse_step", "interleave_moe_layer_step", "moe_layer_interval"


def with_experts(config: Section) -> tuple[int, ...]:
    count = config.integer("num_hidden_layers", 0, least=0, most=MOST_LAYERS)
    layers, dense = range(count), _listed(config, "mlp_only_layers")
    for key in ("mlp_layer_types", "layers_block_type", "hybrid_override_pattern"):
        kinds = _listed(config, key)[: count or None]
        found = tuple(layer for layer, kind in enumerate(kinds) if kind in _KINDS_WITH_EXPERTS)
        # The other two keys may only tell attention from Mamba.
        if found or (kinds and key == "mlp_layer_types"):
            return found
    for key in ("moe_layers", "moe_layers_enum"):
        if key in config:
            named = {str(each).strip() for each in _listed(config, key)}
            return tuple(layer for layer in layers if str(layer) in named)
    if isinstance(config.values.get("moe_layer_freq"), list | tuple):
        flags = _listed(config, "moe_layer_freq")[: count or None]
        return tuple(layer for layer, flag in enumerate(flags) if flag)

    first = max(config.integer(key, 0, least=0) for key in _FIRST)
    last = config.integer("moe_layer_end_index", -1, least=-1)
    step = next((config.integer(key) for key in _STEP if key in config), 1)
    period = config.integer("expert_layer_period", config.integer("moe_layer_freq", 1))
    offset = config.integer("expert_layer_offset", 0, least=0)
    return tuple(
        layer
        for layer in layers[first : last + 1 or None]
        if (layer + 1) % step == 0 and layer % period == offset and layer not in dense
    )


def hashed(config: Section, layers: tuple[int, ...]) -> tuple[int, ...]:
    """Those of DeepSeek-V4's `layers` that choose their experts by token id."""
    if kinds := _listed(config, "mlp_layer_types"):
        return tuple(layer for layer in layers if kinds[layer] == "hash_moe")
    return layers[: config.integer("num_hash_layers", least=0)]


def _listed(config: Section, key: str) -> list[object]:
    """Nemotron has a letter for each layer, and Step numbers with commas between them."""
    value, entries = config.values.get(key), list[object]()
    if isinstance(value, str) and key in ("hybrid_override_pattern", "moe_layers_enum"):
        entries += value.split(",") if key == "moe_layers_enum" else value
    else:
        entries += config.items(key)
    if len(entries) > MOST_LAYERS:
        raise config.error(key, f"that is over the limit of {MOST_LAYERS} layers")
    return entries
