"""Weights of any format as floats, from the formats' definitions. Shares no code with fi_compat."""

import torch

import fi_compat as fc
from tests.support import oracle, problems

KINDS = {
    "block": fc.BlockFp8Weights,
    "per-tensor": fc.PerTensorFp8Weights,
    "per-channel": fc.PerChannelFp8Weights,
    "mxfp8": fc.Mxfp8Weights,
    "nvfp4": fc.Nvfp4Weights,
    "mxfp4": fc.Mxfp4Weights,
}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _times(values, scales):
    """Spread scales [E or 1, tiles down, tiles across], trailing ones left out, over `values`."""
    scales = scales.cpu().float().reshape((*scales.shape, 1, 1, 1)[:3])
    experts, rows, columns = values.shape
    _, down, across = scales.shape
    tiles = values.view(experts, down, rows // down, across, columns // across)
    return (tiles * scales[:, :, None, :, None]).view(values.shape)


def matrices(weights):
    """Return `gate_up` and `down` in fp32, on the CPU."""
    result = []
    for name in ("gate_up", "down"):
        values, scales = getattr(weights, name).cpu(), getattr(weights, f"{name}_scale")
        if values.dtype == torch.uint8:
            values = FP4[torch.stack([values % 16, values // 16], -1).flatten(2).long()]
        else:
            values = problems.as_float(values)
        if isinstance(weights, fc.Nvfp4Weights):
            values = _times(values, getattr(weights, f"{name}_global_scale"))
        if scales.dtype == torch.uint8:
            scales = 2.0 ** (scales.float() - 127)
        result.append(_times(values, scales))
    return result


def output(weights, x, ids, topk_weights):
    return oracle.experts(x, *matrices(weights), ids, topk_weights, weights.expert_offset)
