"""The keywords and values that vLLM 0.35.0 and SGLang 1.0.1 pass, and an older caller's."""

import torch

from fi_compat.fused_moe import ActivationType, Fp8QuantizationType, RoutingMethodType, WeightLayout
from tests.support.cases import CODER, DEEPSEEK, LLAMA4, SMALL
from tests.support.flashinfer_calls import call_for, finalized
from tests.support.oracle import assert_right

_BLOCK = {
    "tune_max_num_tokens": 8192,
    "activation_type": ActivationType.Swiglu.value,
    "gemm1_alpha": None,
    "gemm1_beta": None,
    "gemm1_clamp_limit": None,
    "fp8_quantization_type": Fp8QuantizationType.DeepSeekFp8,
}
_VLLM = {"weight_layout": WeightLayout.BlockMajorK}
_VLLM_PLAIN = {"n_group": 0, "topk_group": 0, "routed_scaling_factor": None}
_SGLANG = {"enable_pdl": True, "do_finalize": True, "output": ...}
_TENSOR = {"tune_max_num_tokens": 16, "activation_type": ActivationType.Swiglu}
_PAIR, _PACKED = SMALL.but("pre-routed pair"), SMALL.but("pre-routed")
_BF16 = SMALL.but("bf16-logits")  # Up to 0.6.7, only these reach FlashInfer's routing.
_SHARE = SMALL.but(share=(8, 8), tokens=20)
_FP4 = SMALL.but(format="nvfp4", experts=8, hidden=512)
_VLLM_LAYOUT = "shuffled blocked"

# `...` stands for a buffer that the call must fill.
ENGINE_CALLS = {
    "vllm-block": (
        CODER,
        _VLLM_LAYOUT,
        _BLOCK | _VLLM | _VLLM_PLAIN | {"routing_replay_out": None},
    ),
    "vllm-block-bf16": (_BF16, _VLLM_LAYOUT, _BLOCK | _VLLM | _VLLM_PLAIN),
    "vllm-block-deepseek": (DEEPSEEK, _VLLM_LAYOUT, _BLOCK | _VLLM),
    "vllm-block-replay": (SMALL, _VLLM_LAYOUT, _BLOCK | _VLLM | {"routing_replay_out": ...}),
    "vllm-block-routed": (_PAIR, _VLLM_LAYOUT, _BLOCK | _VLLM | {"output": ...}),
    "vllm-block-routed-unfinalized": (_PAIR, _VLLM_LAYOUT, _BLOCK | _VLLM | {"do_finalize": False}),
    "vllm-per-tensor": (SMALL.but(format="static"), "", _TENSOR | _VLLM_PLAIN),
    "vllm-per-tensor-bf16": (_BF16.but(format="static"), "", _TENSOR | _VLLM_PLAIN),
    "vllm-llama4": (
        LLAMA4.but("bf16-logits"),
        "",
        _TENSOR | _VLLM_PLAIN | {"routing_replay_out": ...},
    ),
    "sglang-block": (_BF16, "plain", _BLOCK | _SGLANG),
    "sglang-block-unfinalized": (
        _SHARE,
        "plain",
        _BLOCK | _SGLANG | {"do_finalize": False, "output": None},
    ),
    "sglang-block-unfinalized-bf16": (
        _SHARE.but("bf16-logits"),
        "plain",
        _BLOCK | _SGLANG | {"do_finalize": False, "output": None},
    ),
    "sglang-block-routed": (
        _PACKED,
        "plain",
        _BLOCK
        | _SGLANG
        | {"routing_method_type": RoutingMethodType.TopK, "routed_scaling_factor": 2.5},
    ),
    "sglang-per-tensor": (DEEPSEEK.but(format="static"), "", _TENSOR | {"enable_pdl": True}),
    "sglang-per-tensor-routed": (_PACKED.but(format="static"), "", _TENSOR | {"output": ...}),
    "older-caller": (_BF16, "plain", {"tile_tokens_dim": 128, "n_group": 1, "topk_group": 1}),
    "older-caller-without-tile": (SMALL, "plain", {"tile_tokens_dim": None}),
}
FP4_CALLS = {
    "fp4": (_FP4, "", _TENSOR | _VLLM_PLAIN | {"output": ...}),
    "fp4-deepseek": (DEEPSEEK.but(format="nvfp4", hidden=512, inner=192, share=(64, 12)), "", {}),
    "fp4-replay": (_FP4, "", {"routing_replay_out": ...}),
    "fp4-unfinalized": (_FP4, "", {"do_finalize": False}),
    "fp4-unfinalized-bf16": (_FP4.but("bf16-logits"), "", {"do_finalize": False}),
    "fp4-routed": (_FP4.but("pre-routed"), "", _TENSOR | _VLLM_PLAIN | {"output": ...}),
    "fp4-routed-unfinalized": (_FP4.but("pre-routed pair"), "", {"do_finalize": False}),
    "fp4-older-caller": (_FP4.but("bf16-logits"), "", {"tile_tokens_dim": 8, "gated_act_type": 0}),
}


def check_engine_call(name, device, run, computes=True, on_reference=False):
    case, layout, keywords = (ENGINE_CALLS | FP4_CALLS)[name]
    call = call_for(case, device, layout)
    call.rounds = not on_reference
    buffers = {
        "output": torch.zeros_like(call.values, dtype=torch.bfloat16),
        "routing_replay_out": call.ids.new_full((case.tokens + 3, case.rule.top_k), -5).short(),
    }
    call.arguments |= {
        key: buffers[key] if value is ... else value for key, value in keywords.items()
    }
    result = run(call)
    if case.format == "nvfp4" and keywords.get("do_finalize", True):
        (result,) = result
    if keywords.get("output") is ...:
        assert result is buffers["output"]
    if keywords.get("do_finalize") is False:
        assert len(result) == 3
        assert result[2].ndim == 1
    if not computes:
        return
    assert_right(finalized(*result) if isinstance(result, list) else result, call.expected)
    if keywords.get("routing_replay_out") is ...:
        replay = buffers["routing_replay_out"]
        assert torch.equal(replay[: case.tokens].sort().values.long(), call.ids.sort().values)
        assert (replay[case.tokens :] == -5).all()
