"""Checks the weights, router and expert map that a user hands over, and describes their layer."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fi_compat import checks, routers
from fi_compat.backends.registry import BACKENDS
from fi_compat.errors import InputError, unknown_name
from fi_compat.plan import ROUTINGS
from fi_compat.routers import Router, selection
from fi_compat.spec import LayerSpec
from fi_compat.spec.layer import Hints, wants_one_scale
from fi_compat.tensors import ExpertTensors, as_stored, is_capturing
from fi_compat.weights import Weights, calibration, format_of, scales_of, sizes_of
from fi_compat.weights.base import check_values, term_names

ExpertMap = Tensor | Sequence[int]


def spec_of(weights: Weights, router: Router, mapped: bool) -> LayerSpec:
    """Reads no values, so the weights may be on the meta device."""
    if not isinstance(weights, Weights):
        raise InputError(
            f"weights is a {type(weights).__name__}; expected a weights object such as "
            "BlockFp8Weights(gate_up, gate_up_scale, down, down_scale)."
        )
    experts = weights.num_experts
    assert experts is not None
    routing, bias = routers.describe(router)
    selection.check_fit(routing, experts)
    if bias is not None:
        _check_bias(bias, experts)
    local, hidden, intermediate = sizes_of(weights)
    offset = 0 if mapped else weights.expert_offset
    format, scales, terms = format_of(weights), scales_of(weights), term_names(weights)
    is_split = (
        wants_one_scale(format, weights.activation)
        and scales[format.matrix_scale].numel() == 2 * local
    )
    return LayerSpec(
        format, experts, local, offset, hidden, intermediate, routing, "input_scale" in scales,
        mapped=mapped, activation=type(weights.activation), terms=terms, split_limit=is_split,
    )  # fmt: skip


def hints_of(
    enable_pdl: bool | None, tune_max_num_tokens: int | None, batch_invariant: bool
) -> Hints:
    if not isinstance(enable_pdl, bool | None):
        raise InputError(f"enable_pdl is {enable_pdl!r}; expected True, False or None.")
    if tune_max_num_tokens is not None:
        tune_max_num_tokens = checks.integer("tune_max_num_tokens", tune_max_num_tokens, least=1)
    return Hints(enable_pdl, tune_max_num_tokens, checks.flag("batch_invariant", batch_invariant))


def check_options(backend: str, routing: str, self_check: bool | None) -> None:
    for what, name, known in (("backend", backend, BACKENDS), ("routing", routing, ROUTINGS)):
        if not isinstance(name, str) or name not in ("auto", *known):
            raise unknown_name(what, name, ("auto", *known))
    if not (isinstance(self_check, int | None) and self_check in (None, True, False)):
        raise InputError(f"self_check is {self_check!r}; expected True, False or None.")


def experts_of(weights: Weights) -> ExpertTensors:
    """The result may share the weights' memory."""
    _check_loaded("weights are", weights.gate_up)
    if not is_capturing(weights.gate_up.device):
        check_values(weights)
        weights = calibration.mended(weights)
    return as_stored(weights, None)


def bias_of(router: Router, spec: LayerSpec, device: torch.device) -> Tensor | None:
    """Return a copy, in fp32."""
    bias = routers.describe(router)[1]
    if bias is None:
        return None
    _check_bias(bias, spec.num_experts)
    _check_loaded("the router's bias is", bias)
    bias = bias.detach().to(device, torch.float32, copy=True).contiguous()
    if not is_capturing(device) and bias.isnan().any():
        raise InputError("bias holds NaN; check that the router's bias was loaded.")
    return bias


def map_of(expert_map: ExpertMap, spec: LayerSpec, device: torch.device) -> Tensor:
    """Return a copy, in int32."""
    places = map_tensor(expert_map, spec)
    _check_loaded("expert_map is", places)
    outside = (places < -1) | (places >= spec.local_experts)
    if not is_capturing(places.device) and outside.any():
        expert = int(outside.nonzero()[0])
        raise InputError(
            f"expert_map[{expert}] is {int(places[expert])}; expected a place among these "
            f"{spec.local_experts} local experts, from 0, or -1 for an expert that runs elsewhere."
        )
    return places.to(device, torch.int32, copy=True).contiguous()


def map_tensor(expert_map: ExpertMap, spec: LayerSpec) -> Tensor:
    if isinstance(expert_map, list | tuple | range):
        places = [checks.integer("an entry of expert_map", each, least=-1) for each in expert_map]
        expert_map = torch.tensor(places, dtype=torch.int64, device="cpu")
    meaning = "an entry for each expert of the whole layer, which the weights give as num_experts="
    return checks.tensor("expert_map", expert_map, checks.INTEGERS, (spec.num_experts,), meaning)


def _check_bias(bias: Tensor, experts: int) -> None:
    checks.tensor("bias", bias, checks.FLOATS, (experts,), "one value per expert of the layer")


def _check_loaded(subject: str, tensor: Tensor) -> None:
    way_out = "Load them first, or use fi_compat.Experts, which can wait for them."
    checks.loaded(subject, tensor, way_out)
