"""Gives the imported build's `cutlass_fused_moe` a native module: the real one, or the model."""

import contextlib
import ctypes
import functools
import sys
import types

import torch

from fi_compat.spec import gpus
from tests.rig import releases
from tests.rig.model_cutlass import CutlassModel
from tests.rig.native import build_cutlass

H100 = gpus.Gpu("stand-in for an H100", (9, 0), triton=False)
_CYCLES_IN_A_MICROSECOND = 1800


def _provide(load, setattr):
    from flashinfer.fused_moe import core

    spec = types.SimpleNamespace(build_and_load=load)
    setattr(core, "gen_cutlass_fused_moe_sm90_module", lambda *args, **kwargs: spec)
    core.get_cutlass_fused_moe_module.cache_clear()


def install_real(version):
    """Nothing that computes is replaced. The tuner's delay, a module of its own, is PyTorch's."""
    import flashinfer.autotuner
    import tvm_ffi

    path = build_cutlass.build(version)
    for library in ("libcuda.so.1", f"libnvrtc.so.{torch.version.cuda.partition('.')[0]}"):
        ctypes.CDLL(library, ctypes.RTLD_GLOBAL)
    tuner = sys.modules[flashinfer.autotuner.AutoTuner.__module__]
    tuner.delay_kernel = lambda time: torch.cuda._sleep(int(_CYCLES_IN_A_MICROSECOND * time))
    tuner.get_trtllm_utils_module = lambda: None
    # As in production, the first call loads it. That is when it settles on a folder for its cache.
    _provide(functools.cache(lambda: tvm_ffi.load_module(str(path))), setattr)


def install_model(version, gpu, setattr=setattr):
    """FlashInfer is told of an H100, and fi_compat of `gpu`, which is None for the CPU."""
    from flashinfer.fused_moe import core

    if hasattr(core, "get_compute_capability"):
        setattr(core, "get_compute_capability", lambda device: H100.capability)
    setattr(core, "is_cuda_version_at_least", lambda version: True)
    setattr(torch.cuda, "get_device_capability", lambda *device: H100.capability)
    setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    setattr(gpus, "of_device", lambda device: gpu)
    model = CutlassModel(releases.release(version))
    _provide(lambda: model, setattr)
    return model
