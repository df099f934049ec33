"""Asks vLLM's own functions what they choose, for the parts that no small server reaches.

python -m tests.engines.run_vllm_choices JOB.json
Each case returns the name of what vLLM chose, or raises as vLLM would.
"""

import importlib
import itertools
import json
import sys
from pathlib import Path
from unittest import mock

import torch

from tests.engines import claimed_gpu, flashinfer_kernels, machine, triton_kernels, vllm_operations

JOB = json.loads(Path(sys.argv[1]).read_text())
_NUMBERS = itertools.count()


def _configured(**options):
    from vllm import EngineArgs

    arguments = EngineArgs(JOB["folder"], skip_tokenizer_init=True, max_model_len=64, **options)
    return arguments.create_engine_config()


def _valid_attention(**layer):
    from vllm.platforms import current_platform
    from vllm.v1.attention.selector import AttentionSelectorConfig

    wanted = AttentionSelectorConfig(576, torch.bfloat16, "auto", None, use_mla=True, **layer)
    valid, _ = current_platform.get_valid_backends(current_platform.get_device_capability(), wanted)
    return " ".join(each.backend.name for each in valid)


def sparse_mla():
    return _valid_attention(use_sparse=True)


def mla_prefill():
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.prefill.base import MLADimensions
    from vllm.v1.attention.backends.mla.prefill.selector import MLAPrefillSelectorConfig

    sizes = MLADimensions(qk_nope_head_dim=192, qk_rope_head_dim=64, v_head_dim=256)
    wanted = MLAPrefillSelectorConfig(torch.bfloat16, mla_dimensions=sizes)
    return current_platform.get_mla_prefill_backend_cls(wanted).get_name()


def mla_keys():
    from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl

    with mock.patch.object(MLACommonImpl, "__abstractmethods__", frozenset()):
        layer = object.__new__(MLACommonImpl)
    layer._use_flashinfer_concat_mla_k = True  # As vLLM sets it for DeepSeek-V3 on one rank.
    keys = layer._concat_k_nope_k_pe(torch.zeros(2, 128, 128), torch.ones(2, 1, 64))
    assert keys.sum() == 2 * 128 * 64
    return "PyTorch"


def _experts(quantization, **options):
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    options |= {"params_dtype": torch.bfloat16, "quant_config": quantization}
    layer = FusedMoEFactory(128, 8, 256, 128, prefix=f"{next(_NUMBERS)}.experts", **options)
    return layer.routed_experts.quant_method.experts_cls.__name__


def cutlass_moe(**options):
    from vllm.model_executor.layers.quantization.fp8 import Fp8Config

    return _experts(
        Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="static"), **options
    )


def cutlass_relu2():
    return cutlass_moe(activation="relu2_no_mul", ckpt_names=("up_proj", "down_proj", None))


def capped_moe():
    return cutlass_moe(activation="swiglustep")


def clamped_moe():
    return cutlass_moe(swiglu_limit=10.0)


def cutlass_mxfp4():
    """vLLM asks this of it when the triton_kernels package cannot run."""
    from vllm.model_executor.layers.fused_moe import modular_kernel
    from vllm.model_executor.layers.fused_moe.experts import flashinfer_cutlass_moe as cutlass
    from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory

    layer = FusedMoEFactory(128, 8, 256, 128, params_dtype=torch.bfloat16, prefix="mxfp4.experts")
    kind, layout = cutlass.FlashInferExperts, modular_kernel.FusedMoEActivationFormat.Standard
    config = layer.routed_experts.moe_config
    return str(kind.is_supported_config(kind, config, cutlass.kMxfp4Static, None, layout))


def bf16_moe():
    return _experts(None)


def mxfp8_linear():
    from vllm.model_executor.kernels.linear import init_mxfp8_linear_kernel

    return type(init_mxfp8_linear_kernel(weight_shape=(256, 256))).__name__


def _two_ranks():
    return _configured(tensor_parallel_size=2, distributed_executor_backend="external_launcher")


def all_reduce_fusion():
    return str(_two_ranks().compilation_config.pass_config.fuse_allreduce_rms)


def fused_operation():
    """As the models call it that do not go through the fusion pass."""
    importlib.import_module("vllm._custom_ops")  # It must see which operations are really there.
    with mock.patch.object(torch.ops, "_C"):
        from vllm.compilation.passes.fusion import allreduce_rms_fusion as fusion
    if not hasattr(fusion, "flashinfer_trtllm_fused_allreduce_norm"):
        return "withdrawn"
    x = torch.zeros(1, 8)
    with mock.patch.object(fusion, "get_fi_ar_workspace"):
        return fusion.call_trtllm_fused_allreduce_norm(x, x, x[0], 1e-6, 2, True, True, 8, 1)


def all_reduce():
    _two_ranks()
    return (
        "FlashInfer"
        if importlib.import_module("vllm.envs").VLLM_ALLREDUCE_USE_FLASHINFER
        else "own"
    )


def communication_module():
    module = importlib.import_module("vllm.distributed.device_communicators.flashinfer_all_reduce")
    return "FlashInfer" if module.fi_ar_available else "left out"


def compile_cache_key():
    from vllm.compilation.caching import compute_env_and_config_hashes

    return compute_env_and_config_hashes(_configured())[1]


def named_attention():
    return _configured(attention_backend="FLASHINFER").attention_config.backend.name


def main():
    from vllm import distributed
    from vllm.config import VllmConfig, set_current_vllm_config
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    outcomes = {}
    with set_current_vllm_config(VllmConfig()):
        store = Path(JOB["folder"], "store")
        store.unlink(missing_ok=True)
        distributed.init_distributed_environment(1, 0, store.as_uri(), 0, "gloo")
        distributed.initialize_model_parallel(1, 1)
        for name in JOB["cases"]:
            try:
                outcomes[name] = globals()[name]()
            except (Exception, SystemExit) as error:  # noqa: BLE001
                outcomes[name] = f"{type(error).__name__}: {error}"
    Path(JOB["folder"], "outcome.json").write_text(json.dumps(outcomes))


machine.provide_flashinfer(JOB["build"], "python")
triton_kernels.install()
claimed_gpu.claim(JOB["gpu"])
flashinfer_kernels.install()
vllm_operations.install()
main()
