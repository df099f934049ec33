"""Builds single MoE layers of vLLM on our backend, loads them with vLLM's loader, and runs them.

python -m tests.engines.run_vllm_layers JOB.json
One process so covers every quantiser and activation, where each model would start an engine.
"""

import gc
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

from fi_compat import FiCompatError, UnsupportedError
from tests import oracle, problems
from tests.engines import checkpoints, machine, vllm_cpu
from tests.oracle import Bend

JOB = json.loads(Path(sys.argv[1]).read_text())
DEVICE = "cuda" if JOB["level"] == "hopper" else "cpu"
EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 8, 2, 512, 256, 24
_TERMS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 1.5}
_NO_GATE = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
# By name: the checkpoint's writer, its activation, and what a model tells vLLM of that.
LAYERS = {name: (name, oracle.PLAIN, {}) for name in checkpoints.WRITERS} | {
    "clamped": ("block", Bend(limit=0.75), {"swiglu_limit": 0.75}),
    "alpha and beta": (
        "mxfp8",
        Bend(alpha=1.702, beta=1.0, limit=1.5),
        {"activation": "swigluoai_uninterleave", **_TERMS},
    ),
    "GeGLU": ("nvfp4", Bend("GeGLU"), {"activation": "gelu_tanh"}),
    "ReLU2": ("nvfp4", Bend("ReLU2"), _NO_GATE),
}
REFUSED = {
    "activation is GELU": (checkpoints.USUAL["block"].config, {"activation": "gelu"}),
    "scale blocks are [64, 64]": (
        checkpoints.USUAL["block"].config | {"weight_block_size": [64, 64]},
        {},
    ),
}


def build(name, config, options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.layers.quantization import get_quantization_config

    method = config["quant_method"]
    if method == "modelopt":
        method += {"FP8": "", "MXFP8": "_mxfp8"}.get(config["quant_algo"], "_fp4")
    quantization = get_quantization_config(method).from_config(json.loads(json.dumps(config)))
    with torch.device(DEVICE):
        return FusedMoEFactory(
            *(EXPERTS, TOP_K, HIDDEN, INNER),
            params_dtype=torch.bfloat16,
            quant_config=quantization,
            prefix=f"{name}.experts",
            **options,
        )


def bytes_held():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [each.untyped_storage() for each in tensors if not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def run(name, written_by, bend, options):
    writer = checkpoints.WRITERS[written_by]
    stored = problems.experts(EXPERTS, HIDDEN, INNER, writer.format, bend=bend)
    is_weight_only = "weight-only" in name
    runner = build(name, writer.config, options)
    layer = runner.routed_experts
    assert list(runner.load_weights(writer.tensors(stored)))
    before = bytes_held() if name in JOB["weigh"] else None
    try:
        layer.quant_method.process_weights_after_loading(layer)
    except UnsupportedError:
        if DEVICE != "cpu":
            raise
        with mock.patch.dict(os.environ, FI_COMPAT_BACKEND="reference"):  # On a GPU, Triton would.
            layer.quant_method.process_weights_after_loading(layer)
    growth = before and (bytes_held() - before) / stored.tensors[0].nbytes

    random = problems.generator(0)
    x = torch.randn(TOKENS, HIDDEN, generator=random).bfloat16()
    logits = torch.randn(TOKENS, EXPERTS, generator=random)
    weights, ids, _ = oracle.route(oracle.Rule("Renormalize", TOP_K), logits)
    got = layer.forward_modular(*(each.to(DEVICE) for each in (x, weights, ids.int())))
    plan = layer.quant_method._layer.plan
    rounds = plan.backend == "trtllm" and not is_weight_only
    expected = oracle.experts(
        x, *stored.dense, ids, weights, rounding=stored.rounding if rounds else None, bend=bend
    )
    errors = oracle.relative_errors(got.cpu(), expected)
    result = {"format": writer.format, "backend": plan.backend, "errors": errors, "growth": growth}
    if name == "static":
        result["raw copy"] = after_a_raw_copy(runner, x, weights, ids, got)
    return result


def after_a_raw_copy(runner, x, weights, ids, before):
    """Double a scale as `reload_weights(is_checkpoint_format=False)` would."""
    from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
    from vllm.model_executor.utils import weights_already_processed

    runner.routed_experts.w2_weight_scale.data.mul_(2)
    try:
        with weights_already_processed():
            finalize_model_weights(runner)
    except UnsupportedError as error:
        return str(error)
    after = runner.routed_experts.forward_modular(*(t.to(DEVICE) for t in (x, weights, ids.int())))
    return "followed" if torch.equal(after, 2 * before) else "ignored"


def method_of_unquantised_experts():
    config = checkpoints.USUAL["block"].config
    ignored = [f"plain.experts.0.{each}_proj" for each in ("gate", "up", "down")]
    layer = build("plain", config | {"ignored_layers": ["plain.experts", *ignored]}, {})
    return type(layer.routed_experts.quant_method).__name__


def refusal(name, config, options):
    try:
        build(name, config, options)
    except FiCompatError as error:
        return f"{type(error).__name__}: {error}"
    return "none"


def main():
    from vllm import distributed
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(moe_backend="fi_compat"))):
        store = Path(JOB["folder"], "store").as_uri()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        outcome = {
            "layers": {name: run(name, *each) for name, each in LAYERS.items()},
            "refusals": {name: refusal(name, *each) for name, each in REFUSED.items()},
            "unquantised": method_of_unquantised_experts(),
        }
    Path(JOB["folder"], "outcome.json").write_text(json.dumps(outcome))


machine.provide_flashinfer(JOB["flashinfer"], JOB["level"])
if DEVICE == "cpu":
    vllm_cpu.install()
    machine.claim_blackwell("fused_moe.config")  # Which refuses experts with no gate on a CPU.
main()
