"""Finds a layer's gate, and what else its router needs, and checks their types and shapes."""

from typing import NamedTuple

from fi_compat.checkpoints import matrix
from fi_compat.checkpoints.names import Block
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import InputError
from fi_compat.models.description import Model

_GATE = tuple(
    f"{module}.weight"
    for module in "gate router router.layer router.gate router.proj gate.wg moe.gate".split()  # noqa: SIM905
)
_STEERING = (
    *(
        f"{owner}e_score_correction_bias"
        for owner in ("gate.", "", "experts.", "moe_statics.", "gate.moe_statics.")
    ),
    *(f"{owner}expert_bias" for owner in ("", "gate.", "moe.router.")),
    "moe.router_bias",
)
_LINEAR = "router.bias", "gate.bias"
IMAGE_BIAS = "gate.bias_vl"
"""In DeepSeek-V4 and V4.1 with vision, it steers the image tokens."""
_TABLE = ("gate.tid2eid",)
_INPUT_FACTORS, _EXPERT_FACTORS = ("router.scale",), ("router.per_expert_scale",)


class GateNames(NamedTuple):
    """None stands for a tensor that this layer's routing does not use."""

    table: str | None
    bias: str | None
    matrix: str
    input_factors: str | None
    expert_factors: str | None


def find(tensors: Tensors, block: Block, model: Model, is_hashed: bool) -> GateNames:
    experts, width, is_scaled = (
        model.described.num_experts,
        model.gate_width,
        model.family.scaled_gate,
    )

    def one_of(choices: tuple[str, ...]) -> str:
        if name := block.name(choices):
            return name
        raise tensors.missing(block.prefix + choices[0])

    def floats(choices: tuple[str, ...], *shape: int) -> str:
        name = one_of(choices)
        accepted = [shape, (1, *shape)] if len(shape) == 1 else [shape]  # ERNIE's bias is a row.
        if tensors.shape(name) not in accepted or tensors.dtype(name) not in matrix.FLOATS:
            raise _wrong(tensors, name, f"unquantised floats of shape {list(shape)}")
        return name

    biases = _biases(tensors, block, model, is_hashed)
    table = one_of(_TABLE) if is_hashed else None
    if table and not (
        tensors.dtype(table) in ("I32", "I64")
        and tensors.shape(table)[1:] == (model.routing.top_k,)
    ):
        raise wrong_table(tensors, table, model)
    return GateNames(
        table,
        floats(biases, experts) if biases and not is_hashed else None,
        floats(_GATE, experts, width),
        floats(_INPUT_FACTORS, width) if is_scaled else None,
        floats(_EXPERT_FACTORS, experts) if is_scaled else None,
    )


def wrong_table(tensors: Tensors, name: str, model: Model) -> InputError:
    experts, top_k = model.described.num_experts, model.routing.top_k
    return _wrong(tensors, name, f"{top_k} expert ids below {experts} for each token")


def _biases(tensors: Tensors, block: Block, model: Model, is_hashed: bool) -> tuple[str, ...]:
    """The names that the routing's bias may have. A tensor that it would ignore is refused."""
    used: tuple[str, ...] = ()
    if model.routing.bias == "linear":
        used = _LINEAR
    elif model.routing.bias:
        used = *_STEERING, *_LINEAR * model.family.gate_bias_steers
    unused = [name for name in (*_STEERING, *_LINEAR) if name not in used]
    unused += _TABLE * (not is_hashed) + _EXPERT_FACTORS * (not model.family.scaled_gate)
    if extra := block.name(tuple(unused)):
        raise InputError(
            f"{tensors.origin} has {extra}, which the routing of its model_type, "
            f"{model.described.model_type}, does not use. Check that the config belongs to "
            "these weights."
        )
    return used


def _wrong(tensors: Tensors, name: str, expected: str) -> InputError:
    return InputError(
        f"{tensors.origin}: {name} is {tensors.dtype(name)} {list(tensors.shape(name))}; "
        f"going by the config, expected {expected}."
    )
