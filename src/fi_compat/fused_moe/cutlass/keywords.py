"""Spells a call in the keywords and enum members of the installed build."""

import os

import torch

from fi_compat import features
from fi_compat.errors import UnsupportedError, warn_once
from fi_compat.fused_moe.arguments import OMITTED, Arguments
from fi_compat.fused_moe.cutlass.describe import Description
from fi_compat.fused_moe.enums import ActivationType
from fi_compat.probing import records
from fi_compat.versions import library
from fi_compat.versions.cutlass.call import FUNCTION
from fi_compat.versions.cutlass.defects import DEFECTS

_UNSET: Arguments = {
    **dict.fromkeys(("use_packed_weights", "use_wfp4afp8_humming"), False),
    **dict.fromkeys(("profile_ids", "clamped_relu2_limit", "situ_beta", "situ_linear_beta")),
    "swizzled_input_sf": True,
    "backend": "cutlass",
    "nvfp4_4over6": OMITTED,
}
"""What asks for nothing, for the arguments that some builds lack."""
_SWIGLU = ActivationType.Swiglu, ActivationType.SwigluBias


def _is_unset(name: str, value: object) -> bool:
    unset = _UNSET[name]
    return value is unset or (isinstance(value, int | str) and value == unset)


def in_this_build(description: Description, given: Arguments) -> Arguments:
    """An argument that the build lacks is left out only where that changes no result."""
    taken, spelled = description.call.features.parameters[FUNCTION], dict(given)
    if given["input_sf"] is None:
        spelled["swizzled_input_sf"] = True
    if "nvfp4_4over6" not in taken and given["nvfp4_4over6"] is None and not _is_4over6_on():
        spelled["nvfp4_4over6"] = OMITTED
    for name in _UNSET:
        if _is_unset(name, spelled[name]):
            del spelled[name]
        elif name not in taken:
            raise _lack(f"{name}=", name)
    if "workspace_buffer" not in taken:
        del spelled["workspace_buffer"]  # The build allocates its own.

    del spelled["activation_type"]
    activation = description.activation
    if "activation_type" in taken:
        spelled["activation_type"] = library.member("ActivationType", activation.name)
    elif activation not in _SWIGLU:
        raise _lack(f"{activation.name} activation", "activation_type")

    fused = spelled.pop("use_fused_finalize")
    fused = not torch.are_deterministic_algorithms_enabled() if fused is None else fused
    if "use_fused_finalize" in taken:
        spelled["use_fused_finalize"] = fused
    elif not fused and (defect := DEFECTS["cutlass-atomic-sum"]).affects(description.call):
        warn_once(
            f"Repeatable sums are asked of {FUNCTION}, but FlashInfer {features.probe().version} "
            f"has no use_fused_finalize=False, so {defect.symptom}. {defect.first_good} has it."
        )
    return spelled


def _is_4over6_on() -> bool:
    """Builds without the argument go by the environment, which None is to overrule."""
    return os.environ.get("FLASHINFER_NVFP4_4OVER6", "0") != "0"


def _lack(what: str, parameter: str) -> UnsupportedError:
    known = records.by_version().items()
    having = [version for version, build in known if parameter in build["parameters"][FUNCTION]]
    return UnsupportedError(
        f"{FUNCTION} of FlashInfer {features.probe().version} has no {what}, and fi_compat cannot "
        f"run this call itself. Upgrade FlashInfer: {having[0]} is the first that has it."
    )
