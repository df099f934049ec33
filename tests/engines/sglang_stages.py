"""Parts of SGLang's start, run by its own code on options that it has resolved."""

import importlib
import multiprocessing
import runpy

import torch

from fi_compat.engines.sglang import IMPORTS
from tests.engines import flashinfer_kernels

_TOKENS = 4


def import_what_they_share():
    flashinfer = importlib.import_module("flashinfer")
    _leave_in_order(flashinfer, "block_scale_interleave")
    for what in ("weights", "scales"):
        _leave_in_order(flashinfer.fused_moe, f"interleave_moe_{what}_for_sm90_mixed_gemm")
    for name in ("managers.scheduler", "model_executor.runner.flashinfer_autotune"):
        importlib.import_module(f"sglang.srt.{name}")
    importlib.import_module("sglang.srt.models.registry")


def _leave_in_order(module, name):
    """`_loaded` makes all values one, so the order into which FlashInfer puts them is no matter."""
    if hasattr(module, name):
        flashinfer_kernels._replace(module, name, lambda call: next(iter(vars(call).values())))


def options(arguments):
    """Resolving them is all."""


def imports(arguments):
    """Run again the modules that import FlashInfer's names whatever the model."""
    for place in (each.places[0] for each in IMPORTS):
        runpy.run_module("sglang." + place.file.removesuffix(".py").replace("/", "."))


def child(arguments):
    """Spawn a process whose function, as the scheduler's, lies beyond those imports."""
    from sglang.srt.layers.quantization.fp8_utils import get_fp8_gemm_runner_backend

    process = multiprocessing.get_context("spawn").Process(target=get_fp8_gemm_runner_backend)
    process.start()
    process.join()
    if process.exitcode:
        raise ChildProcessError(f"status {process.exitcode}")


def version_check(arguments):
    from sglang.srt.entrypoints.engine import _set_envs_and_config

    _set_envs_and_config(arguments)


def _publish(arguments):
    from sglang.srt.runtime_context import SpawnRanks, publish
    from sglang.srt.server_args import PortArgs

    publish(arguments, role="scheduler", ranks=SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0))
    return PortArgs.init_new(arguments)


def scheduler(arguments):
    """It builds the model and its attention backends, and then tunes on a batch of its own."""
    from sglang.srt.managers.scheduler import Scheduler

    Scheduler(arguments, _publish(arguments))


def _prepare_for_layers(arguments):
    from sglang.srt.arg_groups.model_override_base import model_config_of
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.distributed import bootstrap
    from sglang.srt.layers.moe import initialize_moe_config
    from sglang.srt.layers.quantization.fp8_utils import initialize_fp8_gemm_config
    from sglang.srt.model_loader.loader import _get_quantization_config

    port, model = _publish(arguments).nccl_port, model_config_of(arguments)
    bootstrap.init_parallel_runtime(server_args=arguments, device="cuda", dist_port=port)
    bootstrap.init_layer_runtime(model_config=model)
    initialize_moe_config()
    initialize_fp8_gemm_config()
    torch.set_default_dtype(torch.bfloat16)
    return _get_quantization_config(model, LoadConfig())


def _loaded(layer):
    for parameter in layer.parameters():
        parameter.data.copy_(torch.ones(parameter.shape))
    layer.quant_method.process_weights_after_loading(layer)
    return layer


def experts(arguments):
    from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
    from sglang.srt.layers.moe.topk import StandardTopKOutput
    from sglang.srt.layers.moe.utils import RoutingMethodType

    scheme = _prepare_for_layers(arguments)
    count, top_k, hidden = 8, 2, 512
    method = RoutingMethodType.Renormalize
    layer = FusedMoE(count, hidden, 256, 0, top_k, quant_config=scheme, routing_method_type=method)
    x, logits = torch.randn(_TOKENS, hidden), torch.randn(_TOKENS, count)
    weights, ids = logits.float().softmax(-1).topk(top_k)
    choice = StandardTopKOutput(weights, ids.int(), logits)
    _loaded(layer)(x, choice)


def linear(arguments):
    from sglang.srt.layers.linear import ReplicatedLinear

    scheme = _prepare_for_layers(arguments)
    _loaded(ReplicatedLinear(256, 256, False, quant_config=scheme))(torch.randn(_TOKENS, 256))
