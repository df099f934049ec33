"""Makes PyTorch and NVML answer as a machine with GPUs does, while every tensor is on the CPU.

An engine then takes its own CUDA path, and makes there the choices that it would make on that GPU.
"""

import contextlib
import sys
import types
from typing import NamedTuple
from unittest.mock import MagicMock

import torch
import wrapt
from torch.overrides import TorchFunctionMode

_CPU = torch.device("cpu")
_ENGINES = "vllm", "sglang"
_MEMORY = 180 * 2**30


class Gpu(NamedTuple):
    name: str
    capability: tuple
    multiprocessors: int


GPUS = {"b200": Gpu("NVIDIA B200", (10, 0), 148), "h100": Gpu("NVIDIA H100", (9, 0), 132)}


def claim(name, count=1):
    """Call this before the engine is imported."""
    import torch._dynamo  # noqa: F401 (It must see the real machine.)

    gpu = GPUS[name]
    _answer_for_cuda(gpu, count)
    _CudaIsTheCpu().__enter__()
    _register_operations_for_the_cpu()
    for module in ("pynvml", "vllm.third_party.pynvml"):
        wrapt.register_post_import_hook(lambda nvml: _answer_for_nvml(nvml, gpu, count), module)


def _is_cuda(value):
    is_device = isinstance(value, torch.device | str)
    return is_device and str(value).partition(":")[0] == "cuda"


class _CudaIsTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.cuda or function is torch.Tensor.pin_memory:
            return args[0]
        if function is torch.device and args and (_is_cuda(args[0]) or isinstance(args[0], int)):
            return _CPU
        if function is torch.Tensor.to:
            args = [_CPU if _is_cuda(each) else each for each in args]
        if kwargs and ("device" in kwargs or "pin_memory" in kwargs):
            kwargs = {key: value for key, value in kwargs.items() if key != "pin_memory"}
            if _is_cuda(kwargs.get("device")) or isinstance(kwargs.get("device"), int):
                kwargs["device"] = _CPU
        return function(*args, **kwargs or {})


def _register_operations_for_the_cpu():
    """PyTorch also leaves our mode while it runs a custom operation, so each enters it again."""
    register = torch.library.Library.impl

    def impl(library, name, function, dispatch_key="", **options):
        if library.ns not in _ENGINES or dispatch_key != "CUDA":
            return register(library, name, function, dispatch_key, **options)

        def on_the_cpu(*args, **kwargs):
            with _CudaIsTheCpu():
                return function(*args, **kwargs)

        return register(library, name, on_the_cpu, "CPU", **options)

    torch.library.Library.impl = impl


def _nothing(*args, **kwargs):
    return None


def _answer(value):
    return lambda *args, **kwargs: value


class _Idle:
    """A stream or an event. The CPU has finished all work by the time that it returns."""

    cuda_stream, device, device_index, priority = 0, _CPU, 0, 0
    __init__ = __exit__ = record = wait = synchronize = wait_stream = wait_event = _nothing
    query = _answer(True)
    elapsed_time = _answer(1.0)

    def __enter__(self):
        return self

    def record_event(self, event=None):
        return event or self


def _answer_for_cuda(gpu, count):
    major, minor = gpu.capability
    properties = types.SimpleNamespace(
        name=gpu.name, major=major, minor=minor, total_memory=_MEMORY, uuid="claimed",
        is_integrated=False,
        multi_processor_count=gpu.multiprocessors, L2_cache_size=2**26, warp_size=32,
        shared_memory_per_block_optin=232448, shared_memory_per_multiprocessor=233472,
    )  # fmt: skip
    statistics = {"allocated_bytes.all.peak": 0, "allocated_bytes.all.current": 0}
    stream = _Idle()
    both = {
        **dict.fromkeys(("synchronize", "empty_cache", "reset_peak_memory_stats"), _nothing),
        **dict.fromkeys(("memory_allocated", "max_memory_allocated"), _answer(0)),
        **dict.fromkeys(("memory_reserved", "max_memory_reserved"), _answer(0)),
        "set_stream": _nothing,
        "current_stream": _answer(stream),
        "memory_stats": _answer(statistics),
        "device_count": _answer(count),
    }
    vars(torch.cuda).update(
        both,
        **dict.fromkeys(("set_device", "manual_seed", "manual_seed_all", "init"), _nothing),
        **dict.fromkeys(("device", "stream"), lambda *args: contextlib.nullcontext()),
        is_available=_answer(True),
        is_bf16_supported=_answer(True),
        is_current_stream_capturing=_answer(False),
        current_device=_answer(0),
        default_stream=_answer(stream),
        get_device_capability=_answer(gpu.capability),
        get_device_name=_answer(gpu.name),
        get_device_properties=_answer(properties),
        graph_pool_handle=_answer((0, 1)),
        mem_get_info=_answer((_MEMORY, _MEMORY)),
        Stream=_Idle,
        Event=_Idle,
        nvtx=MagicMock(),
    )
    vars(torch.accelerator).update(
        both,
        set_device_index=_nothing,
        current_device_index=_answer(0),
        device_index=lambda *args: contextlib.nullcontext(),
        get_memory_info=_answer((_MEMORY, _MEMORY)),
    )
    torch.cuda.memory.get_allocator_backend = _answer("none")
    torch.Stream = torch.Event = _Idle
    torch.Tensor.is_cuda = property(_is_asked_by_an_engine)
    torch.Tensor.record_stream = _nothing
    torch.Tensor.is_pinned = _answer(True)
    torch.version.cuda = "13.0"


def _is_asked_by_an_engine(tensor):
    """fi_compat, and the rig's FlashInfer, must know that they compute on a CPU."""
    return sys._getframe(1).f_globals["__name__"].startswith(_ENGINES)


def _answer_for_nvml(nvml, gpu, count):
    memory = types.SimpleNamespace(total=_MEMORY, free=_MEMORY, used=0)
    vars(nvml).update(
        nvmlInit=_nothing,
        nvmlShutdown=_nothing,
        nvmlDeviceGetCount=_answer(count),
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetCudaComputeCapability=_answer(gpu.capability),
        nvmlDeviceGetName=_answer(gpu.name),
        nvmlDeviceGetUUID=_answer("GPU-claimed"),
        nvmlDeviceGetMemoryInfo=_answer(memory),
        nvmlSystemGetConfComputeState=_answer(types.SimpleNamespace(ccFeature=0)),
    )
