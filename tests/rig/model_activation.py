"""The native model's activations, as the GEMM's header describes them and its tables list them."""

import torch

from tests.rig.model_routing import check, raw

_SWIGLU, _GEGLU, _RELU2, _STEP = 3, 4, 6, 7
# The first release with a binary for it. For those after 0.6.13, going by 0.7.8's own list.
_SINCE = {
    ("nvfp4", _GEGLU): "0.4.1",
    ("nvfp4", _RELU2): "0.6.3",
    ("per-tensor", _RELU2): "0.6.3",
    ("per-channel", _RELU2): "0.7.1",
    **{(kernel, _RELU2): "0.6.5" for kernel in ("mxfp8", "mxfp4")},
    **{(kernel, _GEGLU): "0.7.8" for kernel in ("mxfp8", "mxfp4")},
    **{(kernel, _STEP): "0.7.2.post1" for kernel in ("per-tensor", "mxfp8", "nvfp4")},
}


def _activation(call):
    given = vars(call)
    if "gated_act_type" in given:
        return (_SWIGLU, _GEGLU)[call.gated_act_type]
    return int(given.get("act_type", given.get("activation_type", _SWIGLU)))


def check_call(era, call, kernel):
    if (activation := _activation(call)) != _SWIGLU:
        first = None if call.hidden_states.itemsize == 2 else _SINCE.get((kernel, activation))
        check(first and not era.before(first), "no kernel for this activation")


def gated(call, expert, up, gate, gate_scalar=1.0):
    """The limit and beta are in the units of the sums."""
    alpha, beta, limit = (
        otherwise if tensor is None else raw(tensor)[expert]
        for tensor, otherwise in (
            (call.gemm1_alpha, 1.0),
            (call.gemm1_beta, 0.0),
            (call.gemm1_clamp_limit, torch.inf),
        )
    )
    if _activation(call) == _STEP:
        limit = 7 / gate_scalar if call.gemm1_clamp_limit is None else limit
        silu = torch.nn.functional.silu(gate * gate_scalar)
        return up.clamp(-limit, limit) * silu.clamp_max(limit * gate_scalar)
    gate = gate.clamp_max(limit) * gate_scalar
    share = torch.special.ndtr if _activation(call) == _GEGLU else torch.sigmoid
    return (up.clamp(-limit, limit) + beta) * gate * share(alpha * gate)


def fused(call, expert, sums, gate_scalars):
    """Up and gate rows alternate, unless there is no gate."""
    scalar = 1.0 if gate_scalars is None else gate_scalars[expert]
    if _activation(call) == _RELU2:
        return (sums * scalar).relu().square()
    return gated(call, expert, sums[:, 0::2], sums[:, 1::2], scalar)
