"""Finds whether this machine has the programs that FlashInfer and Triton compile with."""

import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from fi_compat.probing.files import BuildFiles

_NO_JIT, _TARGETS = "FLASHINFER_DISABLE_JIT", "FLASHINFER_CUDA_ARCH_LIST"
_DEFAULT_TOOLKIT = "/usr/local/cuda"
_PATIENCE_SECONDS = 30
_LACK = "FlashInfer has no prebuilt module"


def first_cuda(minor: int) -> tuple[int, int]:
    """The first CUDA release for which FlashInfer's aot.py builds a module for sm_10x."""
    return (12, 9) if minor else (12, 8)


def triton_objections() -> Iterator[str]:
    """Before its first launch, Triton compiles a Python extension."""
    if named := os.environ.get("CC"):
        if not shutil.which(named):
            yield f"Triton needs a C compiler, and CC is {named!r}, which is no program; unset CC"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        yield "Triton needs a C compiler, and neither gcc nor clang is on the PATH; install one"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    header = Path(sysconfig.get_path("include", scheme), "Python.h")
    if not header.is_file():
        yield f"Triton needs {header}; install this Python's development headers"


def problems_for_any_gpu(build: BuildFiles, install: str | None) -> Iterator[str]:
    """`install` is the command for prebuilt modules, if there is one."""
    if os.environ.get(_NO_JIT):
        cause = f"{_NO_JIT} forbids compiling one"
        yield _problem(cause, f"Run `unset {_NO_JIT}`", install)
    if not shutil.which(nvcc := _nvcc(build)):
        yield _problem(f"no nvcc at {nvcc} to compile one", _to_name_a_toolkit(""), install)


def problems_for(build: BuildFiles, minor: int, install: str | None) -> Iterator[str]:
    """What else keeps FlashInfer from compiling its MoE module for the GPU sm_10<minor>."""
    listed = _listed_targets()
    minors = [int(each[1]) for each in listed if each[0] == "10"] or [minor]
    if listed and not any(_runs_on(each, minor) for each in listed):
        cause = f"{_TARGETS} is {os.environ[_TARGETS]!r}, which leaves out sm_10{minor}"
        yield _problem(cause, f"Run `unset {_TARGETS}`", install)
    if shutil.which(nvcc := _nvcc(build)):
        release, first = _release_of(nvcc), first_cuda(max(minors))
        way_out = _to_name_a_toolkit(" of release {}.{} or later".format(*first))
        if release is None:
            yield _problem(f"{nvcc} does not give its version", way_out, install)
        elif release < first:
            cause = "{} is of CUDA {}.{}, which cannot compile for sm_10{}"
            yield _problem(cause.format(nvcc, *release, max(minors)), way_out, install)
    if not shutil.which("ninja"):
        own = Path(sysconfig.get_path("scripts"), "ninja")
        way_out = f"Add {own.parent} to the PATH" if own.exists() else "Run `pip install ninja`"
        yield _problem("no ninja on the PATH to compile one", way_out, install)
    # FlashInfer compiles and links with CXX, and hands CC to nvcc, whose own choice is gcc.
    for variable, default in (("CXX", "c++"), ("CC", "gcc")):
        program, *_ = os.environ.get(variable, "").split() or [default]
        if not shutil.which(program):
            way_out = f"Install g++, or set {variable} to a compiler"
            yield _problem(f"no {program} to compile one", way_out, install)
    for part in ("csrc", "include", "cutlass/include", "spdlog/include"):
        if not (build.location / "flashinfer/data" / part).is_dir():
            cause = f"lacks flashinfer/data/{part} to compile one"
            yield _problem(cause, "Reinstall FlashInfer, from a checkout with submodules", install)
            break


def import_problems() -> Iterator[str]:
    """FlashInfer reads its targets when it is imported, even if it compiles nothing."""
    if _TARGETS in os.environ and not _listed_targets():
        yield (
            f"{_TARGETS} is {os.environ[_TARGETS]!r}, so FlashInfer cannot be imported. Set it to "
            "architectures with one space between them, such as '9.0a 10.0a', or unset it."
        )


def _listed_targets() -> list[tuple[str, ...]]:
    """Each one's major, minor and suffix. Empty if the list is absent or cannot be read."""
    words = os.environ.get(_TARGETS, "").split(" ")
    found = [re.fullmatch(r"(\d{1,2})\.(\d)([a-z]?)", word) for word in words]
    return [each.groups() for each in found if each] if all(found) else []


def _runs_on(target: tuple[str, ...], minor: int) -> bool:
    major, own, suffix = target
    return major == "10" and (int(own) == minor or (suffix == "f" and int(own) < minor))


def _nvcc(build: BuildFiles) -> str:
    """In FlashInfer's own order: it looks on the PATH only if no toolkit is named."""
    if named := os.environ.get("FLASHINFER_NVCC", "").split():
        return named[0]
    if toolkit := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return f"{toolkit}/bin/nvcc"
    if found := shutil.which("nvcc"):
        return found
    source = build.location / "flashinfer/jit/cpp_ext.py"
    has_default = not source.is_file() or _DEFAULT_TOOLKIT.encode() in source.read_bytes()
    return f"{_DEFAULT_TOOLKIT}/bin/nvcc" if has_default else "any place on the PATH"


def _release_of(nvcc: str) -> tuple[int, int] | None:
    command = os.environ.get("FLASHINFER_NVCC", "").split() or [nvcc]
    try:
        said = subprocess.check_output(
            [*command, "--version"], stderr=subprocess.STDOUT, timeout=_PATIENCE_SECONDS
        )
    except (OSError, subprocess.SubprocessError):
        return None
    found = re.search(rb"release (\d+)\.(\d+),", said)
    return (int(found[1]), int(found[2])) if found else None


def _to_name_a_toolkit(which: str) -> str:
    first = "Unset FLASHINFER_NVCC and set" if os.environ.get("FLASHINFER_NVCC") else "Set"
    return f"{first} CUDA_HOME to a CUDA toolkit{which}"


def _problem(cause: str, way_out: str, install: str | None) -> str:
    other = f", or run {install}" if install else ""
    return f"{_LACK}, and {cause}. {way_out}{other}."
