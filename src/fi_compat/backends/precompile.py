"""Has a layer's Triton kernels compiled at load, for every size and type of batch."""

import itertools

import torch

from fi_compat import checks
from fi_compat.backends.base import Runner
from fi_compat.backends.external_router import ExternalRouter
from fi_compat.kernels.common import availability
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors, is_capturing, on_device

_TOKENS = 2


def compile_all(
    spec: LayerSpec, tensors: ExpertTensors, runner: Runner, router: ExternalRouter
) -> None:
    device = tensors.device
    if device.type != "cuda" or is_capturing(device) or not availability.launches_on(device):
        return
    from fi_compat.kernels.common import compiling

    with on_device(device):
        compiling.instead_of_launching(lambda: rehearse(spec, tensors, runner, router), device)


def rehearse(
    spec: LayerSpec, tensors: ExpertTensors, runner: Runner, router: ExternalRouter
) -> None:
    """Go through each kind of launch that `fp8_moe` or a drop-in function can ask of this layer."""

    def new(columns: int, dtype: torch.dtype) -> torch.Tensor:
        return torch.zeros((_TOKENS, columns), dtype=dtype, device=tensors.device)

    routes_here, is_prepared = spec.routing.score != "custom", not spec.drop_in
    logits = [new(spec.num_experts, dtype) for dtype in checks.FLOATS if routes_here]
    routings: list[tuple[torch.Tensor | None, ...]] = [(each,) for each in logits]
    if is_prepared or not routes_here:
        top_k = spec.routing.top_k
        routings.append((None, new(top_k, torch.int32), new(top_k, torch.float32)))
    if is_prepared and routes_here:
        router(tensors, logits[0])

    inputs: list[tuple[torch.Tensor, torch.Tensor | None]]
    inputs = [(new(spec.hidden, dtype), None) for dtype in checks.HALVES]
    format = spec.format.input
    # These are the layers for which `fp8_moe` takes quantised input.
    if format.element == "e4m3" and not (format.is_microscaled and spec.routing.weight_on_input):
        rows, columns = format.input_scale.grid(_TOKENS, spec.hidden)
        scale = new(columns, torch.uint8 if format.is_microscaled else torch.float32)[:rows].T
        x = new(spec.hidden, torch.float8_e4m3fn)
        inputs += [(x, scale), (x, scale.contiguous())]
    both = itertools.product(inputs, routings)
    runner.rehearse(tensors, [Batch(*given, *routing) for given, routing in both])
