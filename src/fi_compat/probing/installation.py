"""Finds what is wrong around an installed build, from package metadata and the environment."""

import importlib.metadata
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from fi_compat.probing.files import BuildFiles
from fi_compat.probing.identity import parse_version

_BYPASS = "FLASHINFER_DISABLE_VERSION_CHECK"
_UPSTREAM_INDEX = "https://flashinfer.ai/whl"


class Problem(NamedTuple):
    text: str
    fatal: bool = False
    """FlashInfer will not import, or will run kernels that its source does not describe."""


def problems(build: BuildFiles, version: str | None, in_use: bool) -> list[Problem]:
    """Check the packages beside a build and, if it is this process's own, the environment too."""
    if not build.location.is_dir():
        return []
    folders = [str(build.location), *(sys.path if in_use else ())]
    found = [*_companions(folders, version), *_tvm_ffi(folders, build)]
    if in_use:
        found += _environment(prebuilt=_version_of("flashinfer-jit-cache", folders) is not None)
    return found


def _version_of(name: str, folders: list[str]) -> str | None:
    for distribution in importlib.metadata.distributions(name=name, path=folders):
        if "Version" in distribution.metadata:
            return distribution.version
    return None


def _companions(folders: list[str], version: str | None) -> Iterator[Problem]:
    ours = parse_version(version or "")
    for name, index in (("flashinfer-cubin", ""), ("flashinfer-jit-cache", "/cuXYZ")):
        installed = _version_of(name, folders)
        theirs = parse_version(installed or "")
        if ours and theirs and ours.public != theirs.public:
            nightly = "/nightly" if ours.is_devrelease else ""
            cuda = " (cuXYZ: your CUDA, such as cu130)" if index else ""
            yield Problem(
                f"{name} {installed} does not match flashinfer-python {version}. Run "
                f"`pip install {name}=={ours.public} --index-url {_UPSTREAM_INDEX}{nightly}{index}`"
                f"{cuda}, or `pip uninstall {name}`.",
                fatal=True,
            )


def _tvm_ffi(folders: list[str], build: BuildFiles) -> Iterator[Problem]:
    installed = _version_of("apache-tvm-ffi", folders)
    metadata = "\n".join(text for name, text in build.texts.items() if name.endswith("METADATA"))
    for line in metadata.splitlines():
        if installed and line.startswith("Requires-Dist: apache-tvm-ffi"):
            try:
                wanted = Requirement(line.partition(":")[2]).specifier
            except InvalidRequirement:
                continue
            if parse_version(installed) and not wanted.contains(installed, prereleases=True):
                yield Problem(
                    f"apache-tvm-ffi {installed} is outside this FlashInfer's range. "
                    f"Run `pip install 'apache-tvm-ffi{wanted}'`."
                )


def _environment(prebuilt: bool) -> Iterator[Problem]:
    if os.environ.get(_BYPASS):
        yield Problem(
            f"{_BYPASS} is set, which lets FlashInfer load kernels from another version. "
            f"Run `unset {_BYPASS}`."
        )
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    compilers = os.environ.get("FLASHINFER_NVCC", "nvcc"), f"{toolkit}/bin/nvcc"
    if not prebuilt and not any(shutil.which(compiler) for compiler in compilers):
        yield Problem(
            "FlashInfer has no prebuilt module and no nvcc to compile one. Run `export "
            "CUDA_HOME=<your CUDA toolkit>`, or `pip install flashinfer-jit-cache --index-url "
            f"{_UPSTREAM_INDEX}/cuXYZ` (cuXYZ: your CUDA, such as cu130)."
        )
    cache = Path(os.environ.get("FLASHINFER_WORKSPACE_BASE") or "~").expanduser().absolute()
    cache = cache / ".cache" / "flashinfer"
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        yield Problem(
            f"FlashInfer's cache {cache} cannot be written, which it needs even with prebuilt "
            "modules. Run `export FLASHINFER_WORKSPACE_BASE=<a writable folder>`."
        )
