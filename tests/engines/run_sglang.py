"""Runs SGLang's FlashInfer MoE runner over the rig, inside its start-up tuning and after it.

python -m tests.engines.run_sglang JOB.json
"""

import contextlib
import json
import sys
import types
from pathlib import Path
from unittest import mock

import torch

from fi_compat import FiCompatError, probe
from tests.engines import machine, sglang_limits
from tests.engines.models import MODELS
from tests.engines.sglang_runners import on_flashinfer_if, quant_info, stand_ins
from tests.support import cases, oracle, problems
from tests.support.flashinfer_calls import finalized

_TOKENS = 40


def _register_operations_for_the_cpu():
    register = torch.library.Library.impl

    def impl(library, name, function, dispatch_key="", **options):
        is_theirs = library.ns == "sglang" and dispatch_key == "CUDA"
        return register(library, name, function, "CPU" if is_theirs else dispatch_key, **options)

    torch.library.Library.impl = impl


def _run_layer(model, way):
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm as runner
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.utils import RoutingMethodType

    gate_up, gate_up_scale, down, down_scale = model.experts(0).tensors
    layer = runner.FlashInferTrtllmFp8MoeQuantInfo(
        w13_weight=gate_up.view(torch.uint8).roll(model.inner, 1).view(gate_up.dtype),
        w2_weight=down,
        global_num_experts=model.count,
        local_expert_offset=0,
        local_num_experts=model.count,
        intermediate_size=model.inner,
        routing_method_type=int(RoutingMethodType.Renormalize),
        block_quant=True,
        weight_block_k=128,
        w13_weight_scale_inv=gate_up_scale.roll(model.inner // 128, 1),
        w2_weight_scale_inv=down_scale,
        activation_type=runner.get_activation_type("silu", is_gated=True),
    )
    x = problems.activations(_TOKENS, model.hidden)
    logits = problems.logits_for(model.rule, _TOKENS, model.count, None, "cpu", 0).bfloat16()
    choice = topk.BypassedTopKOutput(x, logits, topk.TopKConfig(model.rule.top_k))
    if "pre-routed" in way:
        weights, ids, _ = oracle.route(model.rule, logits)
        choice = topk.StandardTopKOutput(weights, ids.int(), logits)
    with (
        stand_ins(runner),
        runner.flashinfer_trtllm_deferred_finalize_context("deferred" in way),
    ):
        y = runner.fused_experts_none_to_flashinfer_trtllm_fp8(
            StandardDispatchOutput(x, None, choice),
            layer,
            runner.MoeRunnerConfig(activation="silu"),
            use_routed_topk="pre-routed" in way,
        ).hidden_states
    if "deferred" in way:
        y = finalized(y.gemm2_out, y.expert_weights, y.expanded_idx_to_permuted_idx)
    return x, logits, y


def _run_routing(case, way, on_input):
    """Return the errors of a layer whose routing SGLang's own call would not compute."""
    from sglang.srt.layers.moe import topk
    from sglang.srt.layers.moe.moe_runner import flashinfer_trtllm as runner
    from sglang.srt.layers.moe.token_dispatcher.standard import StandardDispatchOutput
    from sglang.srt.layers.moe.utils import RoutingMethodType

    rule = case.rule
    stored, layer = quant_info(runner, case, RoutingMethodType[rule.method])
    x = problems.activations(_TOKENS, case.hidden)
    # bf16 cannot tell these apart.
    logits = 0.004 * torch.randn(_TOKENS, case.experts, generator=problems.generator(0)) - 1
    logits = logits if way == "fp32 logits" else problems.logits_for(rule, _TOKENS, case.experts)
    weights, ids, _ = oracle.route(rule, logits)
    config = topk.TopKConfig(rule.top_k, torch_native=True)
    if on_input:
        logits = logits.bfloat16()
        config.custom_routing_function = lambda **given: (weights.bfloat16(), ids.int())
    choice = topk.BypassedTopKOutput(x, logits, config)
    run = runner.fused_experts_none_to_flashinfer_trtllm
    if way == "pre-routed":
        choice = topk.StandardTopKOutput(weights, ids.int(), logits)
        run = runner.fused_experts_none_to_flashinfer_trtllm_routed
    is_spoiled = case.format == "static" and probe().version == "0.4.1"
    with stand_ins(runner), on_flashinfer_if(not is_spoiled):
        settings = runner.MoeRunnerConfig(activation="silu", apply_router_weight_on_input=on_input)
        try:
            y = run(StandardDispatchOutput(x, None, choice), layer, settings).hidden_states
        except FiCompatError as error:
            return str(error)
    expected = oracle.experts(x, *stored.dense, ids, weights, 0, on_input, stored.rounding)
    return oracle.relative_errors(y, expected)


def _run_routings():
    llama4 = cases.LLAMA4.but(experts=8, hidden=512)
    softmax = cases.SMALL.but(format="static", experts=8, hidden=512)
    outcomes = {
        (format, way): _run_routing(llama4.but(format=format), way, on_input=True)
        for format in ("static", "block", "nvfp4")
        for way in ("from logits", "pre-routed")
    }
    outcomes["static", "fp32 logits"] = _run_routing(softmax, "fp32 logits", on_input=False)
    outcomes["static", "top-4"] = _run_routing(softmax, "pre-routed", on_input=True)
    return outcomes


@contextlib.contextmanager
def _start_up_tuning():
    """SGLang's own context. Only CUDA's streams, and the model that owns them, stand in."""
    from sglang.srt.model_executor.runner import flashinfer_autotune as tuning

    owner = mock.MagicMock(is_draft_worker=False, device="cpu")
    with (
        mock.patch("torch.cuda.current_stream"),
        mock.patch("torch.cuda.get_device_capability", return_value=(10, 0)),
        mock.patch("torch.cuda.get_device_name", return_value="stand-in for a B200"),
        mock.patch("torch.get_device_module"),
        mock.patch.object(tuning, "should_run_flashinfer_autotune", return_value=True),
    ):
        tuning.attach_flashinfer_managed_autotune_cache(owner)
        with tuning.flashinfer_autotune_context(owner, run_lm_head=False):
            yield


def main(job):
    import transformers.processing_utils  # noqa: F401 (It must see that torchvision is absent.)

    sys.meta_path.append(machine.Unused("torchvision", "gguf"))
    _register_operations_for_the_cpu()
    rigs = machine.provide_flashinfer(job["flashinfer"], job["level"])
    from sglang.srt.plugins import load_plugins

    load_plugins()
    assert "flashinfer" not in sys.modules
    from sglang.srt import runtime_context as context

    alone = types.SimpleNamespace(world_size=1)
    with (
        context.get_context().override_server_args(moe_runner_backend="flashinfer_trtllm"),
        context.get_parallel().override(tp_group=alone, tp_rank=0, pp_rank=0),
        context.override_platform(has_flashinfer=True, device_capability=(10, 0)),
    ):
        import flashinfer.autotuner

        with _start_up_tuning():
            assert flashinfer.autotuner.AutoTuner.get().is_tuning_mode
            _run_layer(MODELS["qwen3"], "from logits")
        assert rigs[0].native.tactics_tried or job["flashinfer"] == "0.4.1"  # It tunes only FP4.
        results = {}
        for name in ("qwen3", "qwen3-next"):
            for way in ("from logits", "pre-routed", "deferred", "pre-routed and deferred"):
                before = rigs[0].native.calls
                results[name, way] = _run_layer(MODELS[name], way), rigs[0].native.calls - before
        torch.save(_run_routings(), Path(job["folder"], "routings.pt"))
        torch.save(sglang_limits.run(), Path(job["folder"], "limits.pt"))
    torch.save(results, Path(job["folder"], "results.pt"))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
