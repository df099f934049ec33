"""Finds the part of a config that describes the language model's experts."""

from collections.abc import Mapping
from dataclasses import replace

from fi_compat.models.keys import EXPERTS, SPELLINGS
from fi_compat.models.section import Section


def sections(top: Section) -> list[Section]:
    """From the outermost to the one that we want."""
    nesting = [top]
    for key in ("thinker_config", "text_config"):
        if key in nesting[-1]:
            nesting.append(nesting[-1].section(key))
    for key in ("llm_config", "language_config"):
        has_experts = any(name in nesting[-1] for name in (EXPERTS, *SPELLINGS[EXPERTS]))
        if key in nesting[-1] and not has_experts:
            nesting.append(nesting[-1].section(key))
    if "ffn_config" in nesting[-1]:
        nesting[-1] = _with_ffn_config(nesting[-1])
    return nesting


def model_type(nesting: list[Section]) -> tuple[Section, str]:
    """Return the innermost section that has one, and its family's name."""
    config = next((each for each in reversed(nesting) if each.values.get("model_type")), nesting[0])
    return config, config.word("model_type", "").removesuffix("_text")


def speaks_of_experts(config: Section) -> str | None:
    """Return a key that a dense model would not have set."""
    for key, value in config.values.items():
        inner = value if isinstance(value, Mapping) else {}
        for path, each in ((key, value), *((f"{key}.{name}", inner[name]) for name in inner)):
            if "expert" in str(path) and isinstance(each, int) and each > 1:
                return str(path)
    return None


def _with_ffn_config(config: Section) -> Section:
    """DBRX keeps the experts' keys apart, and names the norm that renormalises: 1 is the sum."""
    ffn = config.section("ffn_config")
    own = {key: value for key, value in ffn.values.items() if key.startswith(("moe_", "ffn_"))}
    norm = own.get("moe_normalize_expert_weights", 1)
    own["moe_normalize_expert_weights"] = norm == 1 if norm in (1, None) else norm
    if "ffn_act_fn" in ffn:
        own["hidden_act"] = ffn.section("ffn_act_fn").word("name", "silu")
    return replace(config, values={**config.values, **own})
