"""Prepares a process for SGLang: a claimed GPU, the rig's FlashInfer, and only loopback."""

import contextlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

import nvidia_cutlass_dsl
import torch
import wrapt

from tests.engines import (
    claimed_gpu,
    flashinfer_kernels,
    machine,
    sglang_operations,
    triton_kernels,
)

_VARIABLES = {
    "SGLANG_HOST_IP": "127.0.0.1",
    # A kernel of FlashInfer's that has no stand-in must fail, and be neither built nor fetched.
    "FLASHINFER_DISABLE_JIT": "1",
    "FLASHINFER_CUBINS_REPOSITORY": "file:///offline/",
}
_MODELS = "qwen3_moe", "qwen3_next", "deepseek_v2", "deepseek_v4"
_UNUSED = "gguf", "IPython", "soundfile", "torchvision", "quack"
_NEVER_CALLED = (
    "flashinfer.comm.cuda_ipc",  # It opens CUDA's runtime as it is imported.
    "sglang.srt.multimodal.exact_gpu_image_preprocess",  # It runs torchvision as it is imported.
)


def install():
    """Call this before SGLang is imported. The list holds the rig once FlashInfer is."""
    import transformers.processing_utils  # noqa: F401 (It must see that torchvision is absent.)

    os.environ.update(_VARIABLES, SGLANG_DISABLED_MODEL_ARCHS=",".join(_other_models()))
    # CuTe DSL is found through a .pth file, and Python reads none on PYTHONPATH.
    sys.path += [f"{each}/dsl_packages" for each in nvidia_cutlass_dsl.__path__]
    rigs = machine.provide_flashinfer(os.environ["RIG_FLASHINFER"], os.environ["RIG_LEVEL"])
    machine.keep_stores_on_loopback()
    wrapt.register_post_import_hook(_try_ports_on_loopback, "sglang.srt.utils.network")
    wrapt.register_post_import_hook(_without_nccl, "sglang.srt.platforms.cuda")
    sys.modules.update({name: MagicMock(__spec__=None) for name in _NEVER_CALLED})
    triton_kernels.install()
    claimed_gpu.claim(os.environ["RIG_GPU"])
    _complete_the_gpu()
    flashinfer_kernels.install()
    # With the real CuTe DSL, FlashInfer's own modules need no stand-ins.
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, machine.Unused)]
    sys.meta_path.append(machine.Unused(*_UNUSED))
    wrapt.register_post_import_hook(_multiply_in_pytorch, "flashinfer.gemm")
    sglang_operations.install()
    return rigs


def _other_models():
    """Importing them all takes seconds, and SGLang passes over any that fails."""
    folder = Path(importlib.util.find_spec("sglang").origin).parent / "srt/models"
    return [each.stem for each in folder.glob("*.py") if each.stem not in _MODELS]


def _try_ports_on_loopback(network):
    """SGLang looks for a free port by binding it on every interface."""
    addresses = network._get_addrinfos_for_bind
    network._get_addrinfos_for_bind = lambda host=None, port=0: addresses(host or "127.0.0.1", port)
    network._is_port_free_on_both_families = network.is_port_available


def _without_nccl(cuda):
    cuda.CudaDeviceMixin.get_torch_distributed_backend_str = lambda platform: "gloo"


def _complete_the_gpu():
    """SGLang draws streams until it has two, and finds their module by a tensor's device."""
    torch.cuda.Stream.cuda_stream = property(id)
    torch.cuda.StreamContext = lambda stream: contextlib.nullcontext()
    torch.get_device_module = lambda device=None: torch.cuda
    torch.cpu.device = torch.cuda.device
    torch.cuda.get_device_properties(0).max_threads_per_block = 1024


def _multiply_in_pytorch(gemm):
    if hasattr(gemm, "mm_bf16"):
        flashinfer_kernels._replace(
            gemm, "mm_bf16", lambda call: torch.mm(call.a, call.b, out=call.out)
        )
