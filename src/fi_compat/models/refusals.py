"""Says all that we lack for a model, and offers only a way out that would work."""

from fi_compat.errors import UnsupportedModelError, suggestion
from fi_compat.models import arithmetic, nesting
from fi_compat.models.families import FAMILIES, UNSUPPORTED, Family
from fi_compat.models.keys import EXPERTS, SPELLINGS
from fi_compat.models.section import Section

Lacking = dict[str, list[UnsupportedModelError]]
"""By part: routing, activation, experts or format."""


def check_has_experts(config: Section, family: Family | None) -> None:
    if EXPERTS in config:
        if not config.integer(EXPERTS, least=0):
            raise config.refusal(EXPERTS, "a dense model has no experts to run")
        return
    others = f"so are {', '.join(SPELLINGS[EXPERTS])}"
    is_switched_off = config.values.get("enable_moe_block") is False
    if family and not is_switched_off:
        if EXPERTS not in family.values:
            raise config.error(EXPERTS, f"{others}. Expected the number of routed experts")
    elif is_switched_off or not nesting.speaks_of_experts(config):
        raise config.refusal(EXPERTS, f"{others}, and a dense model has no experts to run")


def of_arithmetic(config: Section, typed: Section, name: str, family: Family | None) -> Lacking:
    """`typed` is the section that has the `model_type`."""
    if name in UNSUPPORTED:
        return {part: [typed.refusal("model_type", text)] for part, text in UNSUPPORTED[name]}
    if family is None:
        typed.word("model_type")
        routing = [typed.refusal("model_type", "its routing is not known")]
    else:
        routing = [*arithmetic.routing_objections(config, family, name)]
    activation = [*arithmetic.activation_objections(config, family, name)]
    return {part: each for part, each in (("routing", routing), ("activation", activation)) if each}


def joined(origin: str, name: str, lacking: Lacking) -> UnsupportedModelError:
    reasons = (str(each) for refusals in lacking.values() for each in refusals)
    reason = " ".join(each.removeprefix(f"{origin}: ") for each in reasons)
    if len(lacking) > 1:
        reason = f"fi_compat lacks this model's {' and '.join(lacking)}. {reason}"
    if lacking.keys() == {"format"}:
        reason += " An FP8, NVFP4, MXFP4 or unquantised checkpoint of this model would run."
    in_python = ""
    if lacking.keys() == {"routing"}:
        in_python = "Give prepare the weights and a Router of your own, or topk_ids."
        if name not in FAMILIES and name not in UNSUPPORTED:
            in_python = (
                f"{suggestion(name, FAMILIES)} If it computes as a known family does, call "
                f"fi_compat.register_family({name!r}, like=...) first."
            ).strip()
    return UnsupportedModelError(f"{origin}: {reason}", in_python)
