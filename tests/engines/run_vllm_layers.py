"""Builds single MoE layers of vLLM on our backend, loads them with vLLM's loader, and runs them.

python -m tests.engines.run_vllm_layers JOB.json
One process so covers every quantiser and activation, where each model would start an engine.
"""

import copy
import dataclasses
import gc
import itertools
import json
import os
import sys
from pathlib import Path
from unittest import mock

import torch

import fi_compat as fc
from tests.engines import checkpoints, machine, vllm_cpu
from tests.support import cases, oracle, problems
from tests.support.oracle import Activation

JOB = json.loads(Path(sys.argv[1]).read_text())
DEVICE = "cuda" if JOB["level"] == "hopper" else "cpu"
EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 8, 2, 512, 256, 24
BLOCK = checkpoints.USUAL["block"]
_MOE = "vllm.model_executor.layers.fused_moe"
_TERMS = {"swiglu_alpha": 1.702, "swiglu_beta": 1.0, "swiglu_limit": 1.5}
_STEP = {"activation": "swiglustep", "swiglu_limit": cases.STEP.limit}
_NO_GATE = {"activation": "relu2_no_mul", "ckpt_names": ("up_proj", "down_proj", None)}
# By name: the checkpoint's writer, its activation, and what a model tells vLLM of that.
LAYERS = {name: (name, oracle.PLAIN, {}) for name in checkpoints.WRITERS} | {
    "clamped": ("block", Activation(limit=0.75), {"swiglu_limit": 0.75}),
    "clamped nvfp4": ("nvfp4", Activation(limit=0.75), {"swiglu_limit": 0.75}),
    "alpha and beta": (
        "mxfp8",
        Activation(alpha=1.702, beta=1.0, limit=1.5),
        {"activation": "swigluoai_uninterleave", **_TERMS},
    ),
    "step": ("block", cases.STEP, _STEP),
    "step nvfp4": ("nvfp4", cases.STEP, _STEP),
    "step static": ("static", cases.STEP, _STEP),
    "GeGLU": ("nvfp4", Activation("GeGLU"), {"activation": "gelu_tanh"}),
    "ReLU2": ("nvfp4", Activation("ReLU2"), _NO_GATE),
}
# By vLLM's name: the weights that should come of it.
AT_LOAD = {
    "fp8_per_block": fc.BlockFp8Weights,
    "fp8_per_tensor": fc.PerTensorFp8Weights,
    "fp8_per_channel": fc.PerChannelFp8Weights,
    "mxfp8": fc.Mxfp8Weights,
    "mxfp4": fc.Mxfp4Weights,
}
ALL_TO_ALL = (
    *("allgather_reducescatter", "deepep_high_throughput", "deepep_v2"),
    *("flashinfer_nvlink_one_sided", "flashinfer_nvlink_two_sided"),
    *("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched", "moonep", "passthrough"),
)
_numbers = itertools.count()


def build(quantization, sizes=(EXPERTS, TOP_K, HIDDEN, INNER), prefix=None, **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
    from vllm.model_executor.model_loader.reload import record_metadata_for_reloading

    if isinstance(quantization, dict):
        quantization = checkpoints.vllm_config_of(quantization)
    options |= {"params_dtype": torch.bfloat16, "prefix": f"{prefix or next(_numbers)}.experts"}
    with torch.device(DEVICE):
        runner = FusedMoEFactory(*sizes, quant_config=quantization, **options)
        record_metadata_for_reloading(runner)
    return runner


def on_any_backend(step):
    """Where FlashInfer cannot run a layer, a GPU would take Triton."""
    try:
        return step("auto")
    except fc.UnsupportedError:
        if DEVICE != "cpu":
            raise
        with mock.patch.dict(os.environ, FI_COMPAT_BACKEND="reference"):
            return step("reference")


def loaded(runner, tensors):
    """Return its plan."""
    layer, tensors = runner.routed_experts, list(tensors)
    assert list(runner.load_weights(tensors))
    on_any_backend(lambda backend: layer.quant_method.process_weights_after_loading(layer))
    return layer.quant_method.weights.prepared.plan


def batch(experts=EXPERTS, top_k=TOP_K, hidden=HIDDEN):
    random = problems.generator(0)
    x = torch.randn(TOKENS, hidden, generator=random).bfloat16()
    logits = torch.randn(TOKENS, experts, generator=random)
    return x, *oracle.route(oracle.Rule("Renormalize", top_k), logits)[:2]


def output(runner, x, weights, ids):
    return runner.routed_experts.forward_modular(*(t.to(DEVICE) for t in (x, weights, ids))).cpu()


def errors(runner, dense, **arithmetic):
    x, weights, ids = batch()
    expected = oracle.experts(x, *dense, ids, weights, **arithmetic)
    return oracle.relative_errors(output(runner, x, weights, ids.int()), expected)


def message_of(step):
    try:
        step()
    except fc.FiCompatError as error:
        return f"{type(error).__name__}: {error}"
    return "none"


def bytes_held():
    gc.collect()
    tensors = [each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)]
    storages = [each.untyped_storage() for each in tensors if not each.is_meta]
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def from_a_checkpoint(name, written_by, activation, options):
    writer = checkpoints.WRITERS[written_by]
    stored = problems.experts(EXPERTS, HIDDEN, INNER, writer.format, activation=activation)
    given = dataclasses.replace(stored, static={}) if "weight-only" in name else stored
    runner = build(writer.config, **options)
    before = bytes_held() if name in JOB["weigh"] else None
    plan = loaded(runner, writer.tensors(stored))
    rounds = plan.backend == "trtllm" and given is stored
    result = {"format": writer.format, "backend": plan.backend}
    result["errors"] = errors(
        runner, stored.dense, rounding=rounds and stored.rounding, activation=activation
    )
    if before:
        assert list(runner.load_weights(writer.tensors(stored)))
        output(runner, *batch())
        result["growth"] = (bytes_held() - before) / stored.tensors[0].nbytes
    weights = fc.weights.on(torch.device(DEVICE), given.weights())
    named = os.environ.get("FI_COMPAT_BACKEND")
    alone = on_any_backend(
        lambda b: fc.prepare(weights, fc.Router(2), named or b, self_check=False)
    )
    return result | {"backend of prepare": alone.plan.backend}


def floats(start):
    """Two matrices for each expert, and the same as a checkpoint's tensors."""
    dense = problems.experts(EXPERTS + 1, HIDDEN, INNER).dense
    gate_up, down = (torch.stack([m[start + e] for e in range(EXPERTS)]).bfloat16() for m in dense)
    parts = dict(zip(("gate", "up", "down"), (*gate_up.chunk(2, 1), down), strict=True))
    named = [(f"{e}.{name}_proj.weight", m[e]) for e in range(EXPERTS) for name, m in parts.items()]
    return (gate_up, down), named


def online(name):
    from vllm.config.quantization import _ONLINE_SHORTHANDS
    from vllm.model_executor.layers.quantization.online.base import OnlineQuantizationConfig

    return OnlineQuantizationConfig(_ONLINE_SHORTHANDS[name])


def quantised_at_load(name, kind):
    """Against the same quantisation outside vLLM, and roughly against the floats themselves."""
    from vllm.model_executor.model_loader import reload

    def outcome(matrices):
        x, weights, ids = batch()
        plain = fc.prepare(kind.quantize(*matrices), fc.Router(TOP_K), "reference")
        expected = fc.fp8_moe(x, plain, topk_ids=ids, topk_weights=weights)
        got = output(runner, x, weights, ids)
        return *oracle.relative_errors(got, expected), errors(
            runner, [m.float() for m in matrices]
        )[0]

    def start(backend):
        runner = build(online(name))
        loaded(runner, first[1])  # vLLM quantises as soon as the last tensor has come.
        return runner

    first, second = floats(0), floats(1)
    runner = on_any_backend(start)
    result = {"refit": message_of(lambda: list(runner.load_weights(second[1])))}
    result["errors"] = [outcome(first[0])]
    reload.initialize_layerwise_reload(runner)
    assert list(runner.load_weights(second[1]))
    reload.finalize_layerwise_reload(runner, None)
    result["errors"].append(outcome(second[0]))
    return result


def quantised_tensor_by_tensor():
    """In this mode vLLM quantises in each loader, so that a plain refit can follow too."""
    with mock.patch.dict(os.environ, VLLM_RELOAD_MODE="direct"):
        runner = build(online("fp8_per_block"))
    loaded(runner, floats(0)[1])
    matrices, tensors = floats(1)
    assert list(runner.load_weights(tensors))
    return errors(runner, [each.float() for each in matrices])


def quantised_again():
    """From a checkpoint in block FP8."""
    config, stored = checkpoints.vllm_config_of(BLOCK.config), problems.experts(8, HIDDEN, INNER)
    config.online_quantization_config = online("fp8_per_tensor")
    runner = build(config)
    loaded(runner, BLOCK.tensors(stored))
    assert runner.routed_experts.w2_weight_scale.shape == (EXPERTS,)
    return errors(runner, stored.dense)


def on_four_ranks():
    """Six blocks: two for each of three ranks, and only padding for the last."""
    writer, stored = checkpoints.WRITERS["compressed block"], problems.experts(8, HIDDEN, 768)
    (x, weights, ids), total = batch(), 0
    for rank in range(4):
        with mock.patch(f"{_MOE}.config.get_tensor_model_parallel_rank", return_value=rank):
            runner = build(writer.config, (EXPERTS, TOP_K, HIDDEN, 768), tp_size=4)
        loaded(runner, writer.tensors(stored))
        total += output(runner, x, weights, ids).float()
    return oracle.relative_errors(total, oracle.experts(x, *stored.dense, ids, weights))


def with_its_own_method(make):
    """Some models' layers override `_get_quant_method`."""
    from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts

    own = {"_get_quant_method": lambda layer, prefix, config, moe: make(config, layer)}
    return {"routed_experts_cls": type("ItsOwnExperts", (RoutedExperts,), own)}


def on_deepseeks_method_for_hopper():
    from vllm.models.deepseek_v41.nvidia.quantization import MarlinMxfp4MoEMethod

    writer, stored = checkpoints.USUAL["mxfp4"], problems.experts(8, HIDDEN, INNER, "mxfp4")
    options = with_its_own_method(lambda config, layer: MarlinMxfp4MoEMethod(layer.moe_config))
    runner = build(writer.config, **options)
    loaded(runner, writer.tensors(stored))
    return errors(runner, stored.dense)


def as_all_to_all_delivers():
    """DeepEP v2 leaves rubbish in the rows that it does not fill, and may give one choice each."""
    stored, runner = problems.experts(EXPERTS, HIDDEN, INNER), build(BLOCK.config)
    loaded(runner, BLOCK.tensors(stored))
    found = []
    for width in (TOP_K, 1):
        x, *choice = batch()
        weights, ids = (each[:, :width].clone() for each in choice)
        x[1::2], weights[1::2], ids[1::2] = torch.nan, torch.nan, -1
        expected = oracle.experts(x[::2], *stored.dense, ids[::2], weights[::2])
        found.append(oracle.relative_errors(output(runner, x, weights, ids)[::2], expected))
    return torch.tensor(found).amax(0).tolist()


def after_a_sparse_patch():
    """vLLM reads the old values, and writes them back with some changed."""
    from vllm.model_executor.model_loader import checkpoint_weight_patch as patches

    stored, runner = problems.experts(EXPERTS, HIDDEN, INNER), build(BLOCK.config)
    loaded(runner, BLOCK.tensors(stored))
    stored = stored.changed(lambda gate_up, scale, *rest: scale[3, 0, :2].mul_(4))
    values, places = stored.tensors[1][3, 0, :2].to(DEVICE), torch.arange(2, device=DEVICE)
    name, shape = "3.gate_proj.weight_scale_inv", (INNER // 128, HIDDEN // 128)
    model = mock.Mock(load_weights=lambda tensors: list(runner.load_weights(tensors)))
    patch = patches.CheckpointWeightPatch(name, shape, torch.float32, values, places)
    assert patches.load_checkpoint_weight_patches(model, [patch])
    return errors(runner, stored.dense)


def as_a_copy():
    """A deep copy of the parameters has the checkpoint's bits, and does not follow the layer."""
    stored, runner = problems.experts(EXPERTS, HIDDEN, INNER), build(BLOCK.config)
    loaded(runner, BLOCK.tensors(stored))
    made = copy.deepcopy(runner.routed_experts.state_dict())["w13_weight"]
    assert torch.equal(made.cpu().view(torch.uint8), stored.tensors[0].view(torch.uint8))
    made.view(torch.uint8).zero_()
    return errors(runner, stored.dense)


def with_the_cap_that_step_leaves_unsaid():
    """Its model passes no limit, and relies on the 7 in vLLM's activation."""
    stored = problems.experts(EXPERTS, HIDDEN, INNER)
    stored = stored.changed(lambda gate_up, scale, *rest: scale.mul_(8))
    runner = build(BLOCK.config, activation="swiglustep")
    loaded(runner, BLOCK.tensors(stored))
    assert errors(runner, stored.dense)[0] > 0.2, "the values do not reach the cap"
    return errors(runner, stored.dense, activation=Activation("SwiGLUStep", limit=7.0))


def with_scales_that_part():
    """A clamped NVFP4 layer gets gate and up scales that differ, after it had equal ones."""
    writer, activation = checkpoints.USUAL["nvfp4"], Activation(limit=0.75)
    stored = problems.experts(EXPERTS, HIDDEN, INNER, "nvfp4", activation=activation)
    runner = build(writer.config, swiglu_limit=0.75)
    plan = loaded(runner, writer.tensors(stored))
    stored = problems.experts(EXPERTS, HIDDEN, INNER, "nvfp4")
    assert list(runner.load_weights(writer.tensors(stored)))
    refusal = message_of(lambda: output(runner, *batch()))
    found = errors(runner, stored.dense, activation=activation) if refusal == "none" else None
    return {"backend": plan.backend, "refusal": refusal, "errors": found}


def calls_for(experts, top_k):
    """FlashInfer's, for one batch: in vLLM, and from logits as under `rebind`."""
    stored = problems.experts(experts, 128, 128)
    runner = build(BLOCK.config, (experts, top_k, 128, 128))
    with mock.patch.dict(os.environ, FI_COMPAT_SELF_CHECK="0"):
        loaded(runner, BLOCK.tensors(stored))
        weights = fc.weights.on(torch.device(DEVICE), stored.weights())
        plain = fc.prepare(weights, fc.SoftmaxRouter(top_k), "trtllm")
    x, weights, ids = batch(experts, top_k, 128)
    ids[-1] = -1  # As vLLM marks padding.
    ids[0], ids[1, 0], ids[2, 1:] = experts - 1 - torch.arange(top_k), ids[1, -1], -1
    before = _rigs[0].native.calls
    got = output(runner, x, weights, ids)
    counts = [_rigs[0].native.calls - before]
    fc.fp8_moe(x.to(DEVICE), plain, router_logits=torch.randn(TOKENS, experts, device=DEVICE))
    counts.append(_rigs[0].native.calls - before - counts[0])
    expected = oracle.experts(x[:-1], *stored.dense, ids[:-1], weights[:-1])
    found = oracle.relative_errors(got[:-1], expected)
    return {"calls": counts, "errors": found, "padding": got[-1].abs().max().item()}


def with_all_to_all(backend):
    from vllm.model_executor.layers.fused_moe.config import FusedMoEParallelConfig

    two = {"dp_size": 2, "ep_size": 2, "use_ep": True, "all2all_backend": backend}
    parallel = dataclasses.replace(FusedMoEParallelConfig.make_no_parallel(), **two)
    with (
        mock.patch(f"{_MOE}.layer.make_parallel_config", return_value=parallel),
        mock.patch(f"{_MOE}.all2all_utils.maybe_roundup_layer_hidden_size", return_value=HIDDEN),
    ):
        return message_of(lambda: build(BLOCK.config))


def refusals():
    from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod

    refused = {
        "activation is GELU": {"activation": "gelu"},
        "activation is SWIGLUSTEP with an alpha": _STEP | {"swiglu_alpha": 1.702},
        "scale blocks are [64, 64]": {
            "quantization": BLOCK.config | {"weight_block_size": [64, 64]}
        },
        "scale blocks hold gate and up rows in turn": {"activation": "swigluoai"},
        "weights come through ItsOwn": with_its_own_method(type("ItsOwn", (Fp8MoEMethod,), {})),
    }
    return {
        cause: message_of(lambda o=options: build(**{"quantization": BLOCK.config} | o))
        for cause, options in refused.items()
    }


def method_of_unquantised_experts():
    ignored = [f"plain.experts.0.{each}_proj" for each in ("gate", "up", "down")]
    runner = build(BLOCK.config | {"ignored_layers": ["plain.experts", *ignored]}, prefix="plain")
    return type(runner.routed_experts.quant_method).__name__


def main():
    from vllm import distributed
    from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins
    from vllm.v1.worker.workspace import init_workspace_manager

    load_general_plugins()
    init_workspace_manager(torch.device(DEVICE))
    in_fp8 = on_four_ranks, on_deepseeks_method_for_hopper, as_all_to_all_delivers
    in_fp8 += after_a_sparse_patch, as_a_copy, with_the_cap_that_step_leaves_unsaid
    with set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(moe_backend="fi_compat"))):
        store = Path(JOB["folder"], "store").as_uri()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        outcome = {
            "layers": {name: from_a_checkpoint(name, *each) for name, each in LAYERS.items()},
            "at load": {name: quantised_at_load(name, kind) for name, kind in AT_LOAD.items()},
            "rounded twice": [quantised_tensor_by_tensor(), quantised_again()],
            "cases": {case.__name__: case() for case in in_fp8},
            "scales that part": with_scales_that_part(),
            "calls": {str(each): calls_for(*each) for each in JOB["count calls"]},
            "all-to-all": {backend: with_all_to_all(backend) for backend in ALL_TO_ALL},
            "refusals": refusals(),
            "unquantised": method_of_unquantised_experts(),
        }
    Path(JOB["folder"], "outcome.json").write_text(json.dumps(outcome))


_rigs = machine.provide_flashinfer(JOB["flashinfer"], JOB["level"])
if DEVICE == "cpu":
    vllm_cpu.install()
    machine.claim_blackwell("fused_moe.config")  # Which refuses experts with no gate on a CPU.
main()
