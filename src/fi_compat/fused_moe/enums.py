"""FlashInfer's enums, numbered as in 0.7.8."""

import enum
from typing import TypeVar

from fi_compat.errors import InputError


class RoutingMethodType(enum.IntEnum):
    Default = 0
    Renormalize = 1
    DeepSeekV3 = 2
    Llama4 = 3
    RenormalizeNaive = 4
    TopK = 5
    SigmoidRenorm = 6
    MiniMax2 = 7
    Sigmoid = 8
    TopKSigmoid = 9
    Unspecified = 10
    LogitBiasSigmoidRenorm = 11
    LogitBiasSigmoid = 12


class ActivationType(enum.IntEnum):
    Gelu = 0
    Relu = 1
    Silu = 2
    Swiglu = 3
    Geglu = 4
    SwigluBias = 5
    Relu2 = 6
    SwigluStep = 7
    GegluTanh = 8
    Identity = 9
    Situ = 10
    InvalidType = 11
    ClampedRelu2 = 12
    PowLU = 13


class GatedActType(enum.IntEnum):
    """What the FP4 functions took up to 0.6.2, as `gated_act_type`."""

    SwiGlu = 0
    GeGlu = 1


GATED_ACT_TYPES = {ActivationType.Swiglu: 0, ActivationType.Geglu: 1}
LINEAR_LAYOUT = 2
"""`SfLayout.layout_linear`: scales that are not swizzled."""


class WeightLayout(enum.IntEnum):
    MajorK = 0
    MajorMn = 1
    BlockMajorK = 2


class Fp8QuantizationType(enum.IntEnum):
    NoneFp8 = 0
    DeepSeekFp8 = 1
    MxFp8 = 2
    PerTensorFp8 = 3
    PerChannelFp8 = 4


Member = TypeVar("Member", bound=enum.IntEnum)


def by_name(kind: type[Member], argument: str, value: object) -> Member:
    """Read a member of any build's or engine's enum by its name, and an integer as 0.7.8 does."""
    try:
        if isinstance(value, enum.Enum):
            return kind[value.name]
        if isinstance(value, int) and not isinstance(value, bool):
            return kind(value)
    except (KeyError, ValueError):
        pass
    known = ", ".join(f"{member.name} ({member.value})" for member in kind)
    raise InputError(f"{argument} is {value!r}; expected one of {known}.")


def member(enum_name: str, name: str) -> enum.IntEnum | int:
    """Our counterpart of a member of some build's or engine's enum."""
    if enum_name == "GatedActType":
        return GatedActType[name]
    if enum_name == "SfLayout":
        return LINEAR_LAYOUT if name == "layout_linear" else -1
    for kind in (RoutingMethodType, ActivationType, WeightLayout, Fp8QuantizationType):
        if name in kind.__members__:
            return kind[name]
    raise InputError(f"{enum_name}.{name} is unknown to fi_compat.")
