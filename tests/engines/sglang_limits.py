"""Layers with a SwiGLU limit, through the runners of SGLang that would leave it out."""

import inspect
import itertools
from dataclasses import replace
from unittest import mock

import torch

from fi_compat import FiCompatError, probe
from fi_compat.versions import NEWEST
from tests.engines.models import Model
from tests.engines.sglang_runners import on_flashinfer_if, quant_info, stand_ins
from tests.support import cases, oracle, problems
from tests.support.flashinfer_calls import call_for
from tests.support.oracle import Activation

# Each as SGLang's models state it, and as SGLang's Triton runner then computes it.
_ACTIVATIONS = {
    "clamp": ({"swiglu_limit": 4.0}, Activation(limit=4.0)),
    "cap": ({"gemm1_clamp_limit": 4.0}, Activation("SwiGLUStep", limit=4.0)),
    "low cap": ({"gemm1_clamp_limit": 0.75}, Activation("SwiGLUStep", limit=0.75)),
    "gpt-oss's": (
        {"gemm1_clamp_limit": 3.0, "gemm1_alpha": 1.702},
        Activation(alpha=1.702, beta=1.0, limit=3.0),
    ),
}
_CASE = cases.SMALL.but(experts=8, hidden=512, tokens=24)
_IN_NO_BUILD = ("static", "clamp"), ("block", "low cap")


class _Layer:
    def __init__(self, format, name):
        from sglang.srt.layers.moe.moe_runner import MoeRunnerConfig

        self.is_native = probe().version == str(NEWEST) and (format, name) not in _IN_NO_BUILD
        settings, self.activation = _ACTIVATIONS[name]
        self.case, self.config = _CASE.but(format=format), MoeRunnerConfig(**settings)
        stored = Model("", _CASE.rule, _CASE.experts, format, _CASE.hidden).experts(0)
        gain = 2 * self.activation.limit  # On the input, so that most values exceed the limit.
        if stored.static:
            larger = {"input_scale": stored.static["input_scale"] * gain}
            stored = replace(stored, static=stored.static | larger)
        self.stored, self.x = stored, problems.activations(_CASE.tokens, _CASE.hidden) * gain
        self.logits = problems.logits_for(_CASE.rule, _CASE.tokens, _CASE.experts).bfloat16()
        self.weights, self.ids, _ = oracle.route(_CASE.rule, self.logits)

    def batch(self, way):
        from sglang.srt.layers.moe import topk
        from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput

        choice = topk.StandardTopKOutput(self.weights, self.ids.int(), self.logits)
        if way == "from logits":
            choice = topk.BypassedTopKOutput(self.x, self.logits, topk.TopKConfig(_CASE.rule.top_k))
        return StandardDispatchOutput(self.x, None, choice)

    def answer(self, activation):
        options = {"rounding": self.stored.rounding, "activation": activation}
        return oracle.experts(self.x, *self.stored.dense, self.ids, self.weights, **options)


def _with_and_without(layer, compute, mended):
    """The errors under the plug-in, or its refusal, and those of SGLang's own function."""
    expected = layer.answer(layer.activation)
    with on_flashinfer_if(layer.is_native):
        as_published = oracle.relative_errors(compute(inspect.unwrap(mended)), expected)
        try:
            return oracle.relative_errors(compute(mended), expected), as_published
        except FiCompatError as error:
            return str(error), as_published


def _through_the_runner(layer, way):
    """The layer has no terms, as SGLang builds it for per-tensor FP8 and compressed-tensors."""
    from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm as runner
    from sglang.srt.layers.moe.utils import RoutingMethodType

    _, info = quant_info(runner, layer.case, RoutingMethodType.Renormalize, layer.stored)
    kind = "fp4" if layer.case.format == "nvfp4" else "fp8"
    mended = getattr(runner, f"fused_experts_none_to_flashinfer_trtllm_{kind}")
    with stand_ins(runner):
        return _with_and_without(
            layer, lambda run: run(layer.batch(way), info, layer.config).hidden_states, mended
        )


def _through_mxfp4_trtllm(layer):
    with mock.patch("sglang.srt.utils.is_flashinfer_available"):  # Without CUDA it says no.
        from sglang.srt.layers.quantization import mxfp4_flashinfer_trtllm_moe as module

    given = call_for(layer.case.but("bf16-input"), stored=layer.stored).arguments
    experts = mock.Mock(
        w13_weight=given["gemm1_weights"],
        w2_weight=given["gemm2_weights"],
        w13_weight_scale_inv=given["gemm1_weights_scale"],
        w2_weight_scale_inv=given["gemm2_weights_scale"],
        num_experts=_CASE.experts,
        num_local_experts=_CASE.experts,
        moe_ep_rank=0,
        use_cuda_mxfp4_decode_moe=False,
        **{name: torch.ones(_CASE.experts) for name in given if name.startswith("output")},
    )
    method = module.Mxfp4FlashinferTrtllmMoEMethod(None, "")
    method.flashinfer_mxfp4_moe_precision = "bf16"

    def compute(create_moe_runner):
        create_moe_runner(method, experts, layer.config)
        return method.apply(experts, layer.batch("pre-routed")).hidden_states

    with stand_ins(module):
        return _with_and_without(layer, compute, type(method).create_moe_runner)


def _through_mxfp4_marlin(layer):
    """Marlin's kernels need a GPU. The oracle computes what SGLang asks of them."""
    from sglang.srt.layers.moe.fused_moe_triton import fused_marlin_moe
    from sglang.srt.layers.quantization import marlin_utils, mxfp4_marlin_moe

    def marlin(clamp_limit, gemm1_alpha, **others):
        assert gemm1_alpha is None
        return layer.answer(Activation(limit=clamp_limit))

    method = mxfp4_marlin_moe.Mxfp4MarlinMoEMethod(None, "")
    experts = mock.Mock(w13_weight=torch.empty(_CASE.experts, _CASE.hidden // 16))

    def compute(create_moe_runner):
        create_moe_runner(method, experts, layer.config)
        return method.apply(experts, layer.batch("pre-routed")).hidden_states

    with (
        mock.patch.object(fused_marlin_moe, "fused_marlin_moe", marlin),
        mock.patch.object(marlin_utils, "marlin_make_workspace"),
    ):
        return _with_and_without(layer, compute, type(method).create_moe_runner)


def run():
    ways = "from logits", "pre-routed"
    outcomes = {
        (format, name, way): _through_the_runner(_Layer(format, name), way)
        for format, name, way in itertools.product(("static", "block", "nvfp4"), _ACTIVATIONS, ways)
    }
    for name in ("cap", "low cap"):
        outcomes["mxfp4", name, "trtllm"] = _through_mxfp4_trtllm(_Layer("mxfp4", name))
        outcomes["mxfp4", name, "Marlin"] = _through_mxfp4_marlin(_Layer("mxfp4", name))
    return outcomes
