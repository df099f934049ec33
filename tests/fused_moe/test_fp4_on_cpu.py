"""What the FP4 drop-in functions refuse, and the forms of input that they accept."""

import re
from enum import IntEnum

import pytest
import torch

import fi_compat as fc
from tests.support import cases
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import FP8

FP4 = cases.SMALL.but(format="nvfp4", experts=8)
GatedActType = IntEnum("GatedActType", {"SwiGlu": 0, "GeGlu": 1})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"activation_type": 0}, "since FlashInfer 0.6.3 means Gelu"),
        ({"gated_act_type": 3}, "expected SwiGlu (0) or GeGlu (1)"),
        ({"gated_act_type": 0, "activation_type": 4}, "expected only one of them"),
        ({"activation_type": 5}, "activation_type needs FlashInfer's own kernel"),
        ({"gemm2_bias": torch.ones(8, 256).half()}, "gemm2_bias needs FlashInfer's own kernel"),
        ({"per_token_scale": torch.ones(7)}, "per_token_scale needs FlashInfer's own kernel"),
        ({"nvfp4_4over6": "a recipe"}, "nvfp4_4over6 needs FlashInfer's own kernel"),
        ({"valid_hidden_size": 128}, "valid_hidden_size needs FlashInfer's own kernel"),
        ({"hidden_states": torch.ones(7, 256).bfloat16()}, "bf16 hidden_states has no scale"),
        ({"hidden_states_scale_layout": 0}, "reads only layout_linear"),
        ({"hidden_states_scale": torch.ones(128, 16).to(FP8)}, "expected [7, 16]"),
        ({"gemm1_weights_scale": torch.ones(8, 256, 8).to(FP8)}, "a scale per 1 x 16"),
        ({"output2_scale_scalar": None}, "output2_scale_scalar must be a torch.Tensor"),
        ({"output1_scale_scalar": torch.ones(1)}, "expected [8]"),
        ({"output": torch.ones(7, 128).bfloat16()}, "expected [7, 256]"),
    ],
)
def test_refusals_name_the_argument(changes, message):
    with pytest.raises(fc.FiCompatError, match=re.escape(message)):
        call_for(FP4).through_drop_in(**changes)


def test_spellings_of_the_same_call():
    call = call_for(FP4)
    (expected,) = call.through_drop_in()
    flat = call.arguments["hidden_states_scale"].flatten()
    for (got,) in (
        call.through_drop_in(hidden_states_scale=flat, hidden_states_scale_layout=2),
        call.through_drop_in(valid_hidden_size=256, nvfp4_4over6=None),
        call.positionally(1, True, None, 3, None, None, 8192),
        call.positionally(1, True, None, GatedActType.SwiGlu),
        call.positionally(8, 1),
        call.positionally(None, 1, True),
        call.positionally(1, True, None, 0),
        call.positionally(1, True, None, 3, torch.zeros(7, 256).bfloat16()),
        call.positionally(1, True, None, 3, None, 8192),
    ):
        assert torch.equal(got, expected)
    assert len(call.positionally(1, False)) == 3


def test_no_tokens():
    (result,) = call_for(FP4.but(tokens=0)).through_drop_in()
    assert (result.shape, result.dtype) == ((0, 256), torch.bfloat16)
