"""The native model's per-channel, MXFP8 and NVFP4 experts, read from the bytes as they lie."""

import torch

from tests import microscales
from tests.oracle import FP8
from tests.problems import as_float
from tests.rig.model_routing import check, raw


def check_call(era, call, kernel):
    hidden = call.hidden_states.shape[1] * (2 if kernel == "nvfp4" else 1)
    depth = {"per-channel": 128, "mxfp8": 256, "nvfp4": 512 if era.before("0.6.5") else 256}
    check(hidden % depth[kernel] == 0, "no kernel for this hidden size")
    check(call.intermediate_size % 64 == 0, "no kernel for this intermediate size")
    scale_type = {"per-channel": torch.float32, "mxfp8": torch.uint8, "nvfp4": FP8}[kernel]
    check(call.hidden_states_scale.dtype == scale_type, "hidden_states_scale has a wrong type")
    if kernel == "mxfp8":
        check(call.use_shuffled_weight and not call.weight_layout, "MXFP8 is shuffled MajorK")
    if kernel == "nvfp4":
        swiglu = call.gated_act_type == 0 if era.before("0.6.3") else call.act_type == 3
        check(swiglu, "the model has only SwiGLU")


def input_values(call, kernel):
    values, scales = raw(call.hidden_states), raw(call.hidden_states_scale)
    if kernel == "per-channel":
        return as_float(values) * scales
    return microscales.decoded(values, scales.view(len(values), -1))


def expert(call, kernel, number, x):
    def scalar(name):
        return 1.0 if kernel == "mxfp8" else raw(getattr(call, name))[number]

    first = x @ _matrix(call, kernel, "gemm1", number).T
    gate = torch.nn.functional.silu(first[:, 1::2] * scalar("output1_scales_gate_scalar"))
    hidden = first[:, 0::2] * gate * scalar("output1_scales_scalar")
    if kernel == "per-channel":
        scales = (hidden.abs().amax(-1, keepdim=True) / 448).clamp_min(1 / (448 * 512))
        hidden = (hidden / scales).clamp(-448, 448).to(FP8).float() * scales
    elif kernel == "mxfp8":  # The scale is the largest value's exponent less 8, so some saturate.
        groups = hidden.view(len(hidden), -1, 32)
        scales = 2.0 ** (groups.abs().amax(-1, keepdim=True).log2().floor() - 8).clamp_min(-126)
        hidden = ((groups / scales).clamp(-448, 448).to(FP8).float() * scales).flatten(1)
    else:
        hidden = microscales.rounded(hidden, kernel)
    return hidden @ _matrix(call, kernel, "gemm2", number).T * scalar("output2_scales_scalar")


def _matrix(call, kernel, gemm, number):
    values = raw(getattr(call, f"{gemm}_weights"))[number]
    if kernel == "per-channel":
        scales = raw(getattr(call, f"{gemm}_per_channel_weight_scale"))[number]
        stored = as_float(values) * scales[:, None]
    else:
        scales = raw(getattr(call, f"{gemm}_weights_scale"))[number]
        linear = scales.view(torch.uint8).flatten()[microscales.swizzled_places(*scales.shape)]
        stored = microscales.decoded(values, linear.view(scales.dtype))
    return stored.view(-1, 4, 8, stored.shape[1]).transpose(1, 2).flatten(0, 2)
