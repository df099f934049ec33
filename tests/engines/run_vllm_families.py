"""Compares `load_layer` with the MoE blocks of vLLM's models, where transformers has none.

python -m tests.engines.run_vllm_families JOB.json
A block's own router and activation give the expected result, over float experts.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import torch

import fi_compat as fc
from tests.checkpoints import writing
from tests.engines import checkpoints, claimed_gpu, machine, triton_kernels, vllm_operations
from tests.support import oracle, problems

JOB = json.loads(Path(sys.argv[1]).read_text())
HIDDEN, INNER, TOKENS, DEPTH = 128, 128, 8, 2
_TEXT = {
    **{"model_type": "deepseek_v41_text", "num_hidden_layers": DEPTH, "hidden_act": "silu"},
    **{"hidden_size": HIDDEN, "moe_intermediate_size": INNER, "n_shared_experts": None},
    # With these two, vLLM routes in a Triton kernel, which the interpreter can run.
    **{"n_routed_experts": 256, "num_experts_per_tok": 6, "norm_topk_prob": True},
    **{"dspark_n_routed_experts": 4, "dspark_num_experts_per_tok": 2, "vocab_size": 32},
    **{"scoring_func": "sqrtsoftplus", "topk_method": "noaux_tc", "routed_scaling_factor": 1.75},
    "swiglu_limit": 0.75,
}
_FP4 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
V41 = {
    "model_type": "deepseek_v41",
    "text_config": _TEXT,
    "vision_config": {"num_hidden_layers": 1},
    "quantization_config": _FP4 | {"scale_fmt": "ue8m0", "expert_dtype": "fp4"},
}


def published(stored):
    """One block's tensors, as DeepSeek names them."""
    names = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2", "weight_scale": "scale"}
    count, random = len(stored.tensors[0]), problems.generator(1)
    tensors = {
        "experts." + ".".join(names.get(part, part) for part in name.split(".")): tensor
        for name, tensor in checkpoints.USUAL["mxfp4"].tensors(stored)
    }
    tensors["gate.weight"] = (torch.randn(count, HIDDEN, generator=random) / 16).bfloat16()
    for name in ("gate.bias", "gate.bias_vl"):
        tensors[name] = torch.randn(count, generator=random) / 2
    return tensors


def vllms_block(number, tensors):
    from vllm.config import get_current_vllm_config
    from vllm.models.deepseek_v41.nvidia.model import DeepseekV4MoE
    from vllm.transformers_utils.configs.deepseek_v41 import DeepseekV41Config

    model = SimpleNamespace(hf_config=DeepseekV41Config(**V41))
    whole = SimpleNamespace(**vars(get_current_vllm_config()) | {"model_config": model})
    block = DeepseekV4MoE(whole, prefix=f"model.layers.{number}.ffn")
    assert block.gate.tid2eid is None
    block.gate.weight.copy_(tensors["gate.weight"])
    block.gate.e_score_correction_bias.copy_(tensors["gate.bias"])
    block.gate.bias_vl.copy_(tensors["gate.bias_vl"])
    return block


def expected_of(block, dense, x, token_ids):
    from vllm.model_executor.layers.activation import SiluAndMulWithClamp

    runner, logits = block.experts, x.float() @ block.gate.weight.float().T
    weights, ids = runner.router.select_experts(x, logits, input_ids=token_ids)
    assert runner.routed_experts.activation.name == "SILU"
    activation = SiluAndMulWithClamp(runner.routed_experts.swiglu_limit).forward_native
    result = oracle.experts(x, *dense, ids, weights, activation=activation)
    return result * runner.routed_scaling_factor


def saved(prefix, number, experts):
    stored = problems.experts(experts, HIDDEN, INNER, "mxfp4")
    tensors, folder = published(stored), Path(JOB["folder"], str(number))
    writing.save(folder, V41, {prefix + name: each for name, each in tensors.items()})
    return folder, stored.dense, vllms_block(number, tensors)


def errors_of_a_main_layer():
    folder, dense, block = saved("layers.0.ffn.", 0, 256)
    weights, for_text, gate = fc.load_layer(folder, 0)
    for_images = fc.describe_model(folder).router(block.gate.bias_vl.data)
    x, found = problems.activations(TOKENS, HIDDEN), []
    for router, token in ((for_text, 1), (for_images, block.image_sentinel_lo)):
        layer = fc.prepare(weights, router, "reference")
        got = fc.fp8_moe(x, layer, router_logits=x.float() @ gate.T)
        expected = expected_of(block, dense, x, torch.full((TOKENS,), token))
        found.append(oracle.relative_errors(got, expected)[1])
    return found


def settings_of_a_draft_layer():
    folder, _, block = saved("mtp.0.ffn.", DEPTH, 4)
    weights, router, _ = fc.load_layer(folder, 0, mtp=True)
    return {
        "ours": [weights.num_experts, router.top_k, weights.activation.limit],
        "theirs": [block.n_routed_experts, block.experts.router.top_k, block.swiglu_limit],
    }


@torch.no_grad()
def main():
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config

    with set_current_vllm_config(VllmConfig()):
        store = Path(JOB["folder"], "store").as_uri()
        distributed.init_distributed_environment(1, 0, store, 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        outcome = {"errors": errors_of_a_main_layer(), **settings_of_a_draft_layer()}
    Path(JOB["folder"], "outcome.json").write_text(json.dumps(outcome))


machine.provide_flashinfer(JOB["flashinfer"], JOB["level"])
triton_kernels.install()
claimed_gpu.claim("b200")
vllm_operations.install()
torch.ops._C.silu_and_mul_with_clamp = None  # vLLM looks it up, and we call the PyTorch form.
main()
