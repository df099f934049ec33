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

from tests import oracle, problems
from tests.engines import machine
from tests.engines.models import MODELS
from tests.flashinfer_calls import finalized

_TOKENS = 40


def _register_operations_for_the_cpu():
    register = torch.library.Library.impl

    def impl(library, name, function, dispatch_key="", **options):
        is_theirs = library.ns == "sglang" and dispatch_key == "CUDA"
        return register(library, name, function, "CPU" if is_theirs else dispatch_key, **options)

    torch.library.Library.impl = impl


def _quantize_groups(x, size, column_major_scales):
    values, scales, _ = problems.quantized(x, "block")
    return values, scales.T.contiguous().T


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
        mock.patch.object(runner, "per_token_group_quant_fp8", _quantize_groups),
        mock.patch.object(runner, "use_symmetric_memory", mock.MagicMock()),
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
    torch.save(results, Path(job["folder"], "results.pt"))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
