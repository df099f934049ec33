"""The kernels that compute rows again or complete them, on an output that is made by hand."""

import torch

from fi_compat import routers
from fi_compat.backends.trtllm.staging import Staged
from fi_compat.fused_moe.arguments import with_tile_scales
from fi_compat.spec import LayerSpec, Layout, formats
from fi_compat.tensors import Batch
from tests.support import cases, oracle, problems
from tests.support.flashinfer_calls import call_for, packed

LAYOUTS = ("plain", "shuffled", "shuffled blocked")
_CASE = cases.SMALL.but(
    rule=oracle.Rule("Renormalize", 3), experts=8, share=(1, 6), hidden=384, inner=256, tokens=4
)


def _layer(layout, device):
    call = call_for(_CASE, device, layout)
    given = call.arguments
    names = "gemm1_weights", "gemm1_weights_scale", "gemm2_weights", "gemm2_weights_scale"
    tensors, _ = with_tile_scales(*(given[name] for name in names), None)
    batch = Batch(given["hidden_states"], given["hidden_states_scale"], given["routing_logits"])
    routing, _ = routers.describe(problems.router_for(_CASE.rule))
    lying = Layout(up_first=True, shuffle=16 * ("shuffled" in layout), blocked="blocked" in layout)
    spec = LayerSpec(formats.BLOCK_FP8, 8, 6, 1, 384, 256, routing, layout=lying)
    return call, spec, tensors, batch


def launch(layout, device):
    """Token 0 is sound, 1 and 2 are spoiled, and 3 is an engine's padding."""
    from fi_compat.backends.trtllm import triton_repair

    call, spec, tensors, batch = _layer(layout, device)
    batch.x_scale[1, 3] = torch.nan

    def run(spoiled):
        out = torch.full((4, 384), 7.0, dtype=torch.bfloat16, device=device)
        out[spoiled] = torch.nan
        flag = torch.zeros(1, dtype=torch.int32, pin_memory=device == "cuda")
        triton_repair.repair(spec, tensors, batch, out, flag)
        return out.cpu(), flag.item()

    return call.expected.cpu(), run([1, 2, 3]), run([3])


def check_repair(layout, device):
    expected, (out, was_needed), (_, was_needed_for_padding) = launch(layout, device)
    assert (was_needed, was_needed_for_padding) == (1, 0)
    assert (out[0] == 7).all()
    assert max(oracle.relative_errors(out[1:3], expected[1:3])) < 0.01  # Only bf16 rounds.
    assert out[3].isnan().all()
    assert max(oracle.relative_errors(*add_left_out(layout, device))) < 0.01


def add_left_out(layout, device):
    """Tokens 1 and 3 lack one choice and two."""
    from fi_compat.backends.trtllm import triton_repair

    call, spec, tensors, batch = _layer(layout, device)
    ids = torch.tensor([[0, 0], [3, 0], [0, 0], [5, 2]], device=device)
    weights = torch.tensor([[0, 0], [0.5, 0], [0, 0], [0.25, 1.5]], device=device)
    out = torch.full((4, 384), 0.125, dtype=torch.bfloat16, device=device)
    staged = Staged(batch.x, batch.x_scale, (), left_out=packed(ids, weights))
    triton_repair.add_left_out(spec, tensors, staged, out)
    return out, oracle.experts(call.values, *call.stored.dense, ids, weights) + 0.125
