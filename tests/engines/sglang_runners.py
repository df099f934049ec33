"""What SGLang's trtllm runners need in order to run by themselves, on a CPU."""

import contextlib
import os
from unittest import mock

from fi_compat.fused_moe import replan
from tests.support import microscales, oracle, problems
from tests.support.flashinfer_calls import call_for


def quant_info(runner, case, method, stored=None):
    """SGLang's record of a layer's weights, which lie as FlashInfer takes them."""
    call = call_for(case, stored=stored)
    given, static = call.arguments, call.stored.static
    fields = {
        "w13_weight": given["gemm1_weights"],
        "w2_weight": given["gemm2_weights"],
        "global_num_experts": case.experts,
        "local_expert_offset": 0,
        "local_num_experts": case.experts,
        "routing_method_type": int(method),
    }
    if case.format == "nvfp4":
        return call.stored, runner.FlashInferTrtllmFp4MoeQuantInfo(
            w13_weight_scale=given["gemm1_weights_scale"],
            w2_weight_scale=given["gemm2_weights_scale"],
            g1_scale_c=given["output1_scale_scalar"],
            g1_alphas=given["output1_scale_gate_scalar"],
            g2_alphas=given["output2_scale_scalar"],
            w13_input_scale_quant=1 / static["input_scale"],
            intermediate_size_per_partition=case.inner,
            **fields,
        )
    if case.format == "block":
        fields["weight_block_k"] = 128
        fields["w13_weight_scale_inv"] = given["gemm1_weights_scale"]
        fields["w2_weight_scale_inv"] = given["gemm2_weights_scale"]
    else:
        fields |= {name: each for name, each in given.items() if name.startswith("output")}
        fields["w13_input_scale"] = static["input_scale"]
        for name in ("output1_scales_scalar", "output1_scales_gate_scalar"):
            fields[name] = given[name] * static["input_scale"] / problems.STATIC_INPUT_SCALE
    return call.stored, runner.FlashInferTrtllmFp8MoeQuantInfo(
        intermediate_size=case.inner, block_quant=case.format == "block", **fields
    )


def _quantize_static(x, scale):
    return (x.float() / scale).clamp(-448, 448).to(oracle.FP8), scale


def _quantize_fp4(x, factor, *layout, **options):
    return microscales.encoded(x.float() * factor, "nvfp4")


def _quantize_groups(x, size, column_major_scales):
    values, scales, _ = problems.quantized(x, "block")
    return values, scales.T.contiguous().T


def stand_ins(runner):
    """For the CUDA operations that the runner's module calls."""
    replacements = {
        "per_token_group_quant_fp8": _quantize_groups,
        "scaled_fp8_quant": _quantize_static,
        "fp4_quantize": _quantize_fp4,
        "use_symmetric_memory": mock.MagicMock(),
    }
    return mock.patch.dict(vars(runner), replacements)


@contextlib.contextmanager
def on_flashinfer_if(it_can):
    """A GPU has Triton for what its build cannot run. Here the reference takes that place."""
    with mock.patch.dict(os.environ, FI_COMPAT_BACKEND="auto" if it_can else "reference"):
        replan()
        yield
