"""Calls that set off the defects of `cutlass_fused_moe`, for its real kernels on Hopper.

python -m tests.rig.cutlass_triggers VERSION WAY NAME...

WAY is direct, ours (our kernels) or passed-on (FlashInfer's, with the remedies). Each outcome is
a line of JSON. A defect may end the process, so the tests run this as one of its own.
"""

import json
import os
import sys
import tempfile

import torch

from fi_compat import FiCompatError, fused_moe
from fi_compat.versions import library
from tests.rig import seams
from tests.support import cutlass_calls, oracle

TRIGGERS = {}
"""By name: the defect, and a function that returns the call and what to change in it."""


def _sets_off(defect):
    def register(function):
        TRIGGERS[function.__name__] = defect, function
        return function

    return register


def _call(format="block", tokens=64, **options):
    options = {"experts": 32, "sizes": (512, 256)} | options
    return cutlass_calls.call_for(format, tokens, "cuda", **options)


def _strided(tensor):
    return torch.cat([tensor, tensor.flip(0)], 1)[:, : tensor.shape[1]]


@_sets_off(None)
def sound():
    return _call(), {}


@_sets_off(None)
def sound_per_tensor():
    return _call("per-tensor"), {}


@_sets_off(None)
def sound_with_terms_and_biases():
    activation = oracle.Activation(alpha=1.702, beta=1.0, limit=1.5, biased=True)
    return _call(activation=activation, ep=(2, 1), top_k=10), {}


@_sets_off(None)
def sound_per_tensor_with_terms_and_biases():
    activation = oracle.Activation(alpha=1.702, beta=1.0, limit=1.5, biased=True)
    return _call("per-tensor", activation=activation), {"tp_size": 2, "tp_rank": 1}


@_sets_off("cutlass-dead-expert")
def dead_expert():
    call = _call()
    scales = call.arguments["quant_scales"][0]
    scales[:5] = torch.logspace(-21, -23, 5, device="cuda")[:, None, None]
    return call, {}


def _repeating(call):
    ids = call.arguments["token_selected_experts"]
    ids[::2, 1] = ids[::2, 0]
    return call, {}


@_sets_off("cutlass-repeated-ids")
def repeated_ids_in_a_long_batch():
    return _repeating(_call(tokens=512))


@_sets_off("cutlass-repeated-ids")
def repeated_ids_at_top_10():
    return _repeating(_call(top_k=10))


@_sets_off("cutlass-repeated-ids")
def repeated_ids_per_tensor():
    return _repeating(_call("per-tensor", top_k=10))


@_sets_off("cutlass-strides-ignored")
def strided_input():
    call = _call()
    return call, {"input": _strided(call.arguments["input"])}


@_sets_off("cutlass-strides-ignored")
def strided_choice():
    call = _call()
    names = "token_selected_experts", "token_final_scales"
    return call, {name: _strided(call.arguments[name]) for name in names}


@_sets_off("cutlass-unchecked-scales")
def strided_scales():
    call = _call()
    return call, {"quant_scales": [s.mT.contiguous().mT for s in call.arguments["quant_scales"]]}


@_sets_off("cutlass-unchecked-scales")
def bf16_scales():
    call = _call()
    twice = (torch.cat([each, each]).bfloat16() for each in call.arguments["quant_scales"])
    return call, {"quant_scales": [each.chunk(2)[0] for each in twice]}


@_sets_off("cutlass-null-scale")
def no_input_scale_per_tensor():
    call = _call("per-tensor")
    return call, {"quant_scales": [*call.arguments["quant_scales"][:3], None]}


@_sets_off("cutlass-output-type")
def fp16_output():
    return _call(), {"output_dtype": torch.float16}


@_sets_off("cutlass-terms-override")
def geglu_with_a_limit():
    call = _call(activation=oracle.Activation("GeGLU"))
    return call, {"swiglu_limit": torch.full((32,), 0.5, device="cuda")}


@_sets_off("cutlass-no-tokens")
def no_tokens():
    return _call(tokens=0), {}


def _idle(tokens):
    call = _call(tokens=tokens, ep=(8, 7))
    call.arguments["token_selected_experts"][:] = torch.arange(4, device="cuda")
    return call, {}


@_sets_off("cutlass-idle-rank")
def idle_rank():
    return _idle(1)


@_sets_off("cutlass-idle-rank")
def idle_rank_in_a_long_batch():
    return _idle(16384)


@_sets_off("cutlass-nvcc-unchecked")
def no_nvcc():
    """FlashInfer reads both variables once, so this comes first in its process."""
    os.environ["TRTLLM_DG_NVCC_COMPILER"] = "no-such-nvcc"
    os.environ["TRTLLM_DG_CACHE_DIR"] = tempfile.mkdtemp()
    return _call(), {}


def outcome(way, name):
    call, changes = TRIGGERS[name][1]()
    function = fused_moe.cutlass_fused_moe
    if way == "direct":
        function = library.function("cutlass_fused_moe")
        if activation := call.arguments.get("activation_type"):
            changes["activation_type"] = library.member("ActivationType", activation.name)
    try:
        got = call.through(function, **changes)
        torch.cuda.synchronize()
    except FiCompatError as error:
        return "refused", str(error)
    except Exception as error:  # noqa: BLE001
        return "raises", f"{type(error).__name__}: {error}"[:300]
    expected = call.expected(**changes)
    errors = "{:.3g} overall, {:.3g} in the worst row".format(
        *oracle.relative_errors(got, expected)
    )
    return "right" if oracle.is_right(got, expected) else "wrong", errors


if __name__ == "__main__":
    version, way, *names = sys.argv[1:]
    os.environ["FI_COMPAT_BACKEND"] = "trtllm" if way == "passed-on" else "auto"
    seams.install(version, "cutlass")
    for name in names:
        print(json.dumps({name: outcome(way, name)}), flush=True)
