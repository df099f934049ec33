"""NVRTC and the CUDA driver behind typed names. Both come with PyTorch 2.10 and later."""

import ctypes
import functools
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from fi_compat.kernels.common import out_of_memory

MAP_BYTES = 128
Axes = tuple[tuple[int, int, int], ...]


def _bindings(name: str) -> Any:
    return importlib.import_module(f"cuda.bindings.{name}")


def _checked(answer: tuple[Any, ...]) -> Any:
    status, *results = answer
    if not status:
        return results[0] if results else None
    if status.name == "CUDA_ERROR_OUT_OF_MEMORY":
        raise out_of_memory.error()
    if status.name == "NVRTC_ERROR_OUT_OF_MEMORY":
        raise MemoryError("NVRTC is out of the CPU's memory.")
    raise RuntimeError(f"CUDA answered {status.name}.")


def compiler_version() -> tuple[int, int]:
    _, major, minor = _bindings("nvrtc").nvrtcVersion()
    return major, minor


def hindrance() -> str | None:
    """The driver is known to load only code for the CUDA that PyTorch was built with."""
    wanted = str(torch.version.cuda).partition(".")[0]
    way_out = f'Run: pip install "cuda-bindings[all]=={wanted}.*"'
    try:
        major, _ = compiler_version()
    except (ImportError, OSError, RuntimeError) as error:
        return f"NVRTC cannot be loaded ({' '.join(str(error).split())[:200]}). {way_out}"
    if str(major) != wanted:
        return f"cuda-bindings is for CUDA {major}, and PyTorch for CUDA {wanted}. {way_out}"
    return None


def compile_file(source: Path, options: Sequence[str]) -> tuple[bytes, str]:
    """Return the machine code and the compiler's log."""
    nvrtc, flags = _bindings("nvrtc"), [each.encode() for each in (f"-I{source.parent}", *options)]
    program = _checked(nvrtc.nvrtcCreateProgram(source.read_bytes(), bytes(source), 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = bytearray(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
        _checked(nvrtc.nvrtcGetProgramLog(program, log))
        if status and not status.name.endswith("OUT_OF_MEMORY"):
            raise RuntimeError(f"NVRTC cannot compile {source.name}: {log.decode()}")
        _checked((status,))
        code = bytearray(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, code))
        return bytes(code), log.decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Function:
    """A kernel on the current GPU, which takes one structure."""

    def __init__(self, code: bytes, name: str, threads: int, shared_bytes: int) -> None:
        self._cuda = cuda = _bindings("driver")
        self._threads, self._shared_bytes = threads, shared_bytes
        module = _checked(cuda.cuModuleLoadData(code))
        self._handle = _checked(cuda.cuModuleGetFunction(module, name.encode()))
        limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(cuda.cuFuncSetAttribute(self._handle, limit, shared_bytes))
        self._overlap = cuda.CUlaunchAttribute()
        names = cuda.CUlaunchAttributeID
        self._overlap.id = names.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap.value.programmaticStreamSerializationAllowed = 1
        self._config = functools.lru_cache(self._new_config)

    def launch(self, blocks: int, argument: bytes, overlap: bool, stream: int) -> None:
        config, place = self._config(blocks, overlap, stream), ctypes.c_char_p(argument)
        _checked(self._cuda.cuLaunchKernelEx(config, self._handle, ctypes.addressof(place), 0))

    def _new_config(self, blocks: int, overlap: bool, stream: int) -> Any:
        config = self._cuda.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, stream
        if overlap:
            config.attrs, config.numAttrs = [self._overlap], 1
        return config


@functools.lru_cache(4096)
def tensor_map(address: int, axes: Axes, fetch: int) -> bytes:
    """Describe bytes to the TMA unit. It swizzles rows of 128 for the tensor cores.

    Each axis is a size, a stride and a box's size, from the contiguous axis outwards. CUDA wants
    each stride to span the whole axis before it. L2 reads `fetch` bytes from memory at a time.
    """
    cuda, (sizes, strides, box) = _bindings("driver"), zip(*axes, strict=True)
    swizzle = "128B" if box[0] == 128 else "NONE"
    described = cuda.cuTensorMapEncodeTiled(
        cuda.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT8,
        len(axes),
        address,
        [*map(cuda.cuuint64_t, sizes)],
        [*map(cuda.cuuint64_t, strides[1:])],
        [*map(cuda.cuuint32_t, box)],
        [cuda.cuuint32_t(1)] * len(axes),
        cuda.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(cuda.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
        getattr(cuda.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_L2_{fetch}B"),
        cuda.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(_checked(described).getPtr(), MAP_BYTES)
