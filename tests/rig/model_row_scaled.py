"""The native model's per-channel and microscaled experts, read from the bytes as they lie."""

import torch

from tests.rig import model_activation
from tests.rig.model_routing import check, raw
from tests.support import microscales
from tests.support.oracle import FP8
from tests.support.problems import as_float


def check_call(era, call, kernel):
    hidden = call.hidden_states.shape[1] * (2 if kernel == "nvfp4" else 1)
    depth = {"per-channel": 128, "nvfp4": 512 if era.before("0.6.5") else 256}.get(kernel, 256)
    check(hidden % depth == 0, "no kernel for this hidden size")
    check(call.intermediate_size % 64 == 0, "no kernel for this intermediate size")
    scale_type = {"per-channel": torch.float32, "mxfp8": torch.uint8}.get(kernel, FP8)
    if call.hidden_states.itemsize == 1:
        check(call.hidden_states_scale.dtype == scale_type, "hidden_states_scale has a wrong type")
    if kernel == "mxfp8":
        check(call.use_shuffled_weight and not call.weight_layout, "MXFP8 is shuffled MajorK")
    if kernel.endswith("fp4"):
        check(call.gemm1_weights_scale.dtype == FP8, "gemm1_weights_scale must be fp8")


def input_values(call, kernel):
    values = raw(call.hidden_states)
    if values.itemsize == 2:
        return values.float()
    scales = raw(call.hidden_states_scale)
    if kernel == "per-channel":
        return as_float(values) * scales
    return microscales.decoded(values, _typed(scales, kernel).view(len(values), -1))


def expert(era, call, kernel, number, x):
    def scalars(name):
        given = vars(call).get(name)
        return torch.ones(number + 1, dtype=torch.float32) if given is None else raw(given)

    def sums(gemm, inputs):
        bias = getattr(call, f"{gemm}_bias")
        is_read = bias is not None and not (kernel == "nvfp4" and era.before("0.6.3"))
        offsets = unshuffled(raw(bias)[number, :, None])[:, 0] if is_read else 0
        return inputs @ _matrix(call, kernel, gemm, number).T + offsets

    gate_scalars = scalars("output1_scales_gate_scalar")
    hidden = model_activation.fused(call, number, sums("gemm1", x), gate_scalars)
    hidden = hidden * scalars("output1_scales_scalar")[number]
    if kernel == "per-channel":
        scales = (hidden.abs().amax(-1, keepdim=True) / 448).clamp_min(1 / (448 * 512))
        hidden = (hidden / scales).clamp(-448, 448).to(FP8).float() * scales
    elif kernel == "nvfp4":
        hidden = microscales.rounded(hidden, kernel)
    elif call.hidden_states.itemsize == 1:
        # The scale is the largest value's exponent less 8, so some saturate.
        groups = hidden.view(len(hidden), -1, 32)
        scales = 2.0 ** (groups.abs().amax(-1, keepdim=True).log2().floor() - 8).clamp_min(-126)
        hidden = ((groups / scales).clamp(-448, 448).to(FP8).float() * scales).flatten(1)
    return sums("gemm2", hidden) * scalars("output2_scales_scalar")[number]


def _typed(scales, kernel):
    return scales.view(FP8 if kernel == "nvfp4" else torch.uint8)


def _matrix(call, kernel, gemm, number):
    values = raw(getattr(call, f"{gemm}_weights"))[number]
    if kernel == "per-channel":
        scales = raw(getattr(call, f"{gemm}_per_channel_weight_scale"))[number]
        return unshuffled(as_float(values) * scales[:, None])
    scales = raw(getattr(call, f"{gemm}_weights_scale"))[number]
    linear = scales.view(torch.uint8).flatten()[microscales.swizzled_places(*scales.shape)]
    return unshuffled(microscales.decoded(values, _typed(linear, kernel)))


def unshuffled(stored):
    return stored.view(-1, 4, 8, stored.shape[1]).transpose(1, 2).flatten(0, 2)
