"""Cases for the Triton kernels' activations and microscaled formats."""

import dataclasses
import os
from unittest import mock

from tests.support import cases, oracle
from tests.support.cases import GEGLU, GPT_OSS, RELU2, STEP
from tests.support.flashinfer_calls import call_for, without_its_limit

FEW = cases.SMALL.but(experts=4, rule=oracle.Rule("Renormalize", 2), tokens=5)
_RAGGED = FEW.but("padding fp16", hidden=352, inner=96, tokens=7, share=(1, 3))
# Each way through each kernel once. One or two tokens take the matrix-vector products.
CASES = [
    FEW.but(activation=GPT_OSS),
    FEW.but("pre-routed odd-ids", activation=GPT_OSS, tokens=1, format="per-channel", inner=48),
    FEW.but(activation=RELU2, format="static"),
    FEW.but(
        "own-router weight-on-input", activation=oracle.Activation("ReLU2", biased=True), tokens=1
    ),
    FEW.but(activation=GEGLU, format="nvfp4"),
    _RAGGED.but(activation=RELU2, format="nvfp4", hidden=336, inner=80),
    _RAGGED.but(activation=GPT_OSS, format="mxfp4"),
    FEW.but("quantized", activation=GPT_OSS, format="mxfp4", tokens=1, hidden=352, inner=96),
    FEW.but("own-router weight-on-input", format="nvfp4", tokens=1),
    FEW.but("quantized strided pre-routed odd-ids", format="mxfp8", hidden=352, inner=96),
    FEW.but(format="mxfp8", tokens=1),
    FEW.but(activation=STEP),
    FEW.but(activation=STEP, format="per-channel", tokens=1, hidden=128, inner=48),
]
DROP_IN_CASES = [
    FEW.but(activation=GPT_OSS, format="nvfp4"),
    FEW.but(activation=RELU2, format="nvfp4", tokens=1),
    FEW.but("bf16-input", activation=GPT_OSS, format="mxfp4"),
    FEW.but("pre-routed", format="nvfp4"),
    FEW.but(format="mxfp8"),
    FEW.but(activation=RELU2, format="per-channel"),
    FEW.but(activation=cases.CLAMPED),
    FEW.but("no-limit", activation=STEP, format="static"),
]


def check_drop_in(case, device):
    spell = without_its_limit if "no-limit" in case.twists else call_for
    call = dataclasses.replace(spell(case, device), rounds=False)
    with mock.patch.dict(os.environ, FI_COMPAT_BACKEND="triton", FI_COMPAT_SELF_CHECK="0"):
        result = call.through_drop_in()
    oracle.assert_right(result[0] if isinstance(result, list) else result, call.expected)
