"""Collects the headers that a release compiles against but does not ship."""

import re
import shutil
from pathlib import Path

import tvm_ffi
from packaging.version import Version

from tests.rig.releases import cached, wheel_folder

# Later flashinfer-cubin wheels are not on the package index, so later releases get no kernel table.
LAST_KERNEL_TABLE = "0.6.13"
EXPORT = "trtllmGen_bmm_export"
TOOLKIT_WHEELS = {
    "cublasLt.h": "nvidia-cublas==13.1.1.3",
    "curand_kernel.h": "nvidia-curand==10.4.0.35",
    "nvrtc.h": "nvidia-cuda-nvrtc==13.0.88",
}


def has_kernel_table(version):
    return Version(version) <= Version(LAST_KERNEL_TABLE)


def include_folders(version, toolkit):
    """Return the extra include folders for a release, in search order."""
    folders = [cached(f"headers/gemm-{version}", lambda folder: _gemm(version, folder))]
    if version == "0.4.1":
        folders.append(cached("headers/tvm-ffi-beta", _beta_tvm_ffi))
    else:
        folders.append(Path(tvm_ffi.__file__).parent / "include")
    for header, wheel in TOOLKIT_WHEELS.items():
        if not (toolkit / "include" / header).exists():
            folders.append(wheel_folder(wheel, re.compile("/include/")))
    return folders


def _edit(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text(), count=1, flags=re.S)
    assert count == 1, f"{pattern} is not in {path}"
    path.write_text(text)


def _gemm(version, folder):
    donor = version if has_kernel_table(version) else LAST_KERNEL_TABLE
    found = wheel_folder(f"flashinfer-cubin=={donor}", re.compile("/batched_gemm[^/]*/include/"))
    export = folder / "flashinfer" / "trtllm" / "batched_gemm" / EXPORT
    if (found / EXPORT).exists():
        shutil.copytree(found / EXPORT, export)
    if has_kernel_table(version):
        shutil.copy(found / "flashinferMetaInfo.h", folder)
    else:
        _edit(export / "GemmGatedActOptions.h", r"\n  GeGlu,", r"\g<0> SiTuGlu,")
        _edit(export / "Enums.h", r"(enum class EltwiseActType \{.*?\n)\};", r"\1ClampedRelu2,};")


def _beta_tvm_ffi(folder):
    """Give tvm-ffi 0.1.0 the three names that 0.4.1 uses from the withdrawn 0.1.0b15."""
    stable = wheel_folder("apache-tvm-ffi==0.1.0", re.compile("^tvm_ffi/include/"))
    shutil.copytree(stable, folder, dirs_exist_ok=True)
    header = folder / "tvm" / "ffi" / "container" / "tensor.h"
    _edit(
        header,
        r"class Tensor : public ObjectRef \{\n public:\n",
        r"\g<0>DLTensor const* operator->() const { return GetDLTensorPtr(); }\n"
        r"template <class... Args>\n"
        r"static Tensor FromDLPackAlloc(Args... args) { return FromEnvAlloc(args...); }\n",
    )
    _edit(
        header,
        r"class TensorView \{\n public:\n",
        r"\g<0>DLTensor const* operator->() const { return &tensor_; }\n",
    )
    _edit(header, r"\Z", "\n#define TVMFFIEnvGetTensorAllocator() TVMFFIEnvTensorAlloc\n")
