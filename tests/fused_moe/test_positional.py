"""Positional calls in the order of any release."""

import pytest
import torch

import fi_compat as fc
from fi_compat import fused_moe
from fi_compat.fused_moe.positional import Reader
from tests.support import cases
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import Rule, assert_right

SIGMOID = cases.SMALL.but(rule=Rule("Sigmoid", 4))
ROUTED, STATIC = cases.SMALL.but("pre-routed"), cases.SMALL.but(format="static")


@pytest.mark.parametrize(
    ("case", "tail"),
    [
        (cases.SMALL, (1,)),
        (cases.SMALL, (1, False, 0, True, None, 8192)),
        (SIGMOID, (8, False)),
        (SIGMOID, (fused_moe.RoutingMethodType.Sigmoid,)),
        (cases.SMALL, (8, 1)),
        (cases.SMALL, (16, 1, False)),
        (cases.SMALL, (None, 1)),
        (cases.SMALL, (1, False, 0, True)),  # do_finalize or enable_pdl: the result is the same.
        (cases.SMALL, (1, False, 0, None, 8192)),
        (cases.SMALL, (1, False, 0, False, 8192)),
        (cases.SMALL, (1, False, 0, True, None, 8192, 1, 3)),
        (STATIC, (8, 1, False)),
        (STATIC, (1, False, 4096, 3)),
        (ROUTED, (1, False, 0, False, None, 8192)),
    ],
)
def test_a_call_that_one_order_fits_is_read_in_it(case, tail):
    call = call_for(case)
    assert_right(call.positionally(*tail), call.expected)


@pytest.mark.parametrize("tile", [4, 8, 32, None])
def test_the_call_in_flashinfer_0_4_1_s_own_tests(tile):
    call = call_for(cases.DEEPSEEK, layout="shuffled blocked")
    layout = {"use_shuffled_weight": True, "weight_layout": 2, "enable_pdl": True}
    assert_right(call.positionally(tile, routing_method_type=2, **layout), call.expected)
    if tile != 4:
        assert_right(call.positionally(tile, 2, **layout), call.expected)


@pytest.mark.parametrize("before", [(1, False, 0, True, None), (1, False, 0, True, None, None)])
def test_a_positional_output_is_filled(before):
    call, output = call_for(ROUTED), torch.zeros(7, 256, dtype=torch.bfloat16)
    assert call.positionally(*before, output) is output
    assert_right(output, call.expected)


def test_the_weights_tell_fused_shared_experts_from_an_activation():
    reader = Reader(fused_moe.trtllm_fp8_block_scale_moe)
    for rows, name in ((35, "num_fused_shared_experts"), (32, "activation_type")):
        stable = {"gemm1_weights": torch.zeros(rows), "local_num_experts": 32}
        arguments = *map(stable.get, reader.stable), 1, False, 0, True, None, 8192, 1, 3
        assert list(reader.read(arguments, {}).items())[-1] == (name, 3)


@pytest.mark.parametrize(
    ("case", "tail", "message"),
    [
        (cases.SMALL, (8,), "routing_method_type as in the newest release, or tile_tokens_dim"),
        (
            cases.SMALL,
            (1, False, 0, False),
            "do_finalize as in the newest .* enable_pdl as in 0.6.0",
        ),
        (STATIC, (1, False), "do_finalize as in the newest .* enable_pdl as in 0.6.0"),
        (cases.SMALL, (1, 0), r"\(1, 0\) fit the order of no FlashInfer release"),
    ],
)
def test_a_call_that_could_mean_two_things_or_none_is_refused(case, tail, message):
    with pytest.raises(fc.FiCompatError, match=f"{message}.* Pass them by keyword"):
        call_for(case).positionally(*tail)
