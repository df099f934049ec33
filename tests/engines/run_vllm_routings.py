"""Runs single MoE layers of vLLM, on a claimed B200, with the kernels that vLLM chooses for them.

python -m tests.engines.run_vllm_routings JOB.json
Each layer has a value that vLLM's own call to FlashInfer loses.
"""

import importlib.util
import json
import sys
from pathlib import Path
from typing import NamedTuple

import torch
import wrapt

from fi_compat import FiCompatError
from tests.engines import checkpoints, claimed_gpu, machine, triton_kernels, vllm_operations
from tests.engines.models import Model
from tests.support import microscales, oracle, problems
from tests.support.oracle import Rule

TOKENS = 48


class Layer(NamedTuple):
    model: Model
    options: dict
    """What a model tells vLLM of its router."""


def _grouped(rule, format, scoring_func="sigmoid", renormalize=True):
    options = {"use_grouped_topk": True, "scoring_func": scoring_func, "renormalize": renormalize}
    options |= {"num_expert_group": rule.groups[0], "topk_group": rule.groups[1]}
    model = Model("", rule, 32, format, hidden=512, bias_near=7.0)
    return Layer(model, options | {"routed_scaling_factor": rule.scale})


def _llama4(format):
    options = {"renormalize": False, "apply_router_weight_on_input": True}
    return Layer(Model("", Rule("Llama4", 1), 8, format, hidden=512), options)


_DEEPSEEK = Rule("DeepSeekV3", 4, (4, 2), 2.5)
LAYERS = {
    "groups, per tensor": _grouped(_DEEPSEEK, "static"),
    "fp32 bias, block": _grouped(_DEEPSEEK, "block"),
    "fp32 bias and factor, NVFP4": _grouped(_DEEPSEEK, "nvfp4"),
    "sigmoid, not renormalised": _grouped(_DEEPSEEK, "block", renormalize=False),
    "Llama 4, block": _llama4("block"),
    "Llama 4, NVFP4": _llama4("nvfp4"),
    "softmax with a factor": _grouped(Rule("Renormalize", 4, scale=2.5), "block", "softmax"),
    "softmax in groups": _grouped(Rule("Renormalize", 4, (4, 2)), "block", "softmax"),
    "softmax, not renormalised": Layer(Model("", Rule("Default", 4), 32), {"renormalize": False}),
}


def build(name, model, options):
    from vllm.model_executor.layers.fused_moe import layer as layers
    from vllm.model_executor.layers.quantization import get_quantization_config
    from vllm.model_executor.models.llama4 import Llama4MoE

    writer = checkpoints.USUAL[model.format]
    method = writer.config["quant_method"].replace("modelopt", "modelopt_fp4")
    if model.rule.on_input:
        options = options | {"custom_routing_function": Llama4MoE.custom_routing_function}
    if model.rule.biased:
        options = options | {"e_score_correction_bias": torch.nn.Parameter(model.bias(0), False)}
    whole = getattr(layers, "FusedMoEFactory", None) or layers.FusedMoE
    block = whole(
        *(model.count, model.rule.top_k, model.hidden, model.inner),
        params_dtype=torch.bfloat16,
        quant_config=get_quantization_config(method).from_config(dict(writer.config)),
        prefix=f"layers.{list(LAYERS).index(name)}.experts",
        **options,
    )
    experts = getattr(block, "routed_experts", block)
    for stored_as, tensor in writer.tensors(model.experts(0)):
        expert, matrix, suffix = stored_as.split(".")
        shard = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}[matrix]
        target = f"{'w2' if shard == 'w2' else 'w13'}_{suffix}"
        parameter = getattr(experts, target)
        parameter.weight_loader(parameter, tensor, target, shard, int(expert))
    experts.quant_method.process_weights_after_loading(experts)
    if hasattr(block, "maybe_init_modular_kernel"):
        block.maybe_init_modular_kernel()
    return block


def run(name, config, rigs):
    from vllm.forward_context import set_forward_context

    model, options = LAYERS[name]
    block = build(name, model, options)
    x = problems.activations(TOKENS, model.hidden)
    logits = problems.logits_for(model.rule, TOKENS, model.count, model.bias(0)).bfloat16()
    before = rigs[0].native.calls
    try:
        with set_forward_context(None, config), torch.no_grad():
            y = block(x.clone(), logits)
    except FiCompatError as error:
        return {"refusal": str(error)}
    if model.rule.biased and not options["renormalize"]:  # The oracle's rule renormalises.
        ids = oracle.route(model.rule, logits, model.bias(0))[1]
        y = y / logits.float().sigmoid().gather(1, ids).sum(1, keepdim=True)
    return {"errors": model.errors(0, x, logits, y), "calls": rigs[0].native.calls - before}


def _provide_quantisers():
    def quantize_static(values, x, scale, *group):
        values.copy_((x.float() / scale).clamp(-448, 448))

    def quantize_fp4(x, factor, is_sf_swizzled_layout=True, **options):
        assert not is_sf_swizzled_layout
        return microscales.encoded(x.float() * factor.flatten()[0], "nvfp4")

    def swizzled(scales):
        return scales.flatten()[microscales.swizzled_places(*scales.shape).flatten().argsort()]

    torch.ops._C.static_scaled_fp8_quant = quantize_static
    torch.ops._C.cutlass_scaled_mm_supports_fp4 = lambda capability: True
    for module, functions in {
        "vllm._custom_ops": {"scaled_fp4_quant": quantize_fp4},
        "flashinfer": {"fp4_quantize": quantize_fp4, "nvfp4_block_scale_interleave": swizzled},
    }.items():
        wrapt.register_post_import_hook(lambda each, new=functions: vars(each).update(new), module)


def main(job):
    rigs = machine.provide_flashinfer(job["flashinfer"], job["level"])
    triton_kernels.install()
    claimed_gpu.claim("b200")
    vllm_operations.install()
    _provide_quantisers()
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    import flashinfer  # noqa: F401

    config = VllmConfig()
    with set_current_vllm_config(config):
        store = Path(job["folder"], "store").as_uri()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        if importlib.util.find_spec("vllm.v1.worker.workspace"):
            importlib.import_module("vllm.v1.worker.workspace").init_workspace_manager(
                torch.device("cpu")
            )
        outcome = {name: run(name, config, rigs) for name in job["layers"]}
    Path(job["folder"], "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
