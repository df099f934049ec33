"""Finds what is wrong around an installed build, from package metadata and the environment."""

import importlib.metadata
import importlib.util
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fi_compat.probing import caches, commands, compilers, packages
from fi_compat.probing.commands import CUBIN, JIT_CACHE
from fi_compat.probing.files import BuildFiles
from fi_compat.probing.identity import parse_version
from fi_compat.probing.packages import TVM_FFI

TRITONS = "triton", "pytorch-triton"
_BYPASS = "FLASHINFER_DISABLE_VERSION_CHECK"
# From 0.7.0 flashinfer-jit-cache is a shim, and a package per architecture holds the modules.
_PROVIDER = re.compile(r"(?i)(flashinfer.jit.cache.sm\d+[af]?)-")
_UNVERSIONED = "0.0.0"


class Problem(NamedTuple):
    text: str
    fatal: bool = False
    """FlashInfer will not import, or will run kernels that its source does not describe."""


def problems(build: BuildFiles, version: str | None, in_use: bool) -> list[Problem]:
    """Check the packages beside a build and, if it is this process's own, the environment too."""
    if not build.location.is_dir():
        return []
    folders, loader = _folders(build, in_use), _loader(build)
    kernels = _kernel_packages(folders)
    found = [
        _mismatch(name, kernels[name], version or "", _is_ignored(name, loader, in_use), loader)
        for name in _stale(kernels, version)
    ]
    found += _tvm_ffi(folders, build, in_use)
    if in_use:
        found += _switches()
        if not _prebuilt(build, version):
            install = commands.for_modules(version, loader)
            found += map(Problem, compilers.problems_for_any_gpu(build, install))
        found += map(Problem, caches.flashinfer_problems())
    return found


def module_problems(build: BuildFiles, version: str | None, minor: int) -> Iterator[str]:
    """Why this process's FlashInfer would get no MoE module for the GPU sm_10<minor>."""
    yield from caches.flashinfer_problems()
    prebuilt = _prebuilt(build, version)
    if not (serving := [name for name in prebuilt if _is_for(name, minor)]):
        install = commands.for_modules(version, _loader(build))
        yield from compilers.problems_for_any_gpu(build, install)
        yield from compilers.problems_for(build, minor, install)
    for name in serving:
        cuda = re.search(r"\+cu(\d+)(\d)\b", prebuilt[name])
        if cuda and (int(cuda[1]), int(cuda[2])) < (first := compilers.first_cuda(minor)):
            yield (
                f"{name} {prebuilt[name]} has no code for sm_10{minor}, which came with CUDA "
                f"{first[0]}.{first[1]}. Run `pip uninstall {name} -y`, and FlashInfer compiles."
            )


def companions_of(build: BuildFiles, in_use: bool) -> dict[str, str]:
    """The versions of the packages that FlashInfer's MoE path depends on. An archive has none."""
    if not build.location.is_dir():
        return {}
    folders = _folders(build, in_use)
    return _kernel_packages(folders) | packages.versions_of((TVM_FFI, "torch", *TRITONS), folders)


def packaged_binaries(build: BuildFiles, version: str | None) -> Path | None:
    """The folder of flashinfer-cubin's files, if this process's FlashInfer would take them."""
    for found in importlib.metadata.distributions(name=CUBIN, path=_folders(build, True)):
        is_stale = _stale({CUBIN: found.version}, version) and not os.environ.get(_BYPASS)
        return None if is_stale else Path(str(found.locate_file("flashinfer_cubin/cubins")))
    return None


def _folders(build: BuildFiles, in_use: bool) -> list[str]:
    return [str(build.location), *(sys.path if in_use else ())]


def _loader(build: BuildFiles) -> str:
    return build.texts.get("flashinfer/jit/env.py", "")


def _kernel_packages(folders: list[str]) -> dict[str, str]:
    infos = (info.name for folder in folders for info in Path(folder).glob("flashinfer*-info"))
    names = {match[1] for info in infos if (match := _PROVIDER.match(info))}
    providers = sorted(name.lower().replace("_", "-") for name in names)
    return packages.versions_of((CUBIN, JIT_CACHE, *providers), folders)


def _prebuilt(build: BuildFiles, version: str | None) -> dict[str, str]:
    """The packages that this process's FlashInfer would take modules from, and their versions."""
    kernels, loader = _kernel_packages(_folders(build, True)), _loader(build)
    ignored = {name for name in _stale(kernels, version) if _is_ignored(name, loader, True)}
    usable = {name: each for name, each in kernels.items() if name not in {CUBIN, *ignored}}
    if JIT_CACHE not in usable:
        usable = {}
    elif "get_jit_cache_providers" in loader:
        del usable[JIT_CACHE]
    else:
        usable = {JIT_CACHE: usable[JIT_CACHE]}
    has_own = any(build.location.glob("flashinfer/data/aot/fused_moe_trtllm_*/*.so"))
    return usable or ({"flashinfer-python": ""} if has_own else {})


def _is_for(package: str, minor: int) -> bool:
    """Code with the suffix `a` runs on one GPU, and other code on the later ones of its family."""
    target = re.search(r"-sm(\d+)(\d)([af]?)$", package)
    if target is None:
        return True
    own = int(target[2])
    return target[1] == "10" and (own == minor or (own < minor and target[3] != "a"))


def _stale(kernels: dict[str, str], version: str | None) -> list[str]:
    ours = parse_version(version or "")
    if ours is None or ours.public == _UNVERSIONED:  # FlashInfer does not check those either.
        return []
    return [
        name
        for name, installed in kernels.items()
        if ((theirs := parse_version(installed)) and theirs.public != ours.public)
        or (name == CUBIN and theirs and theirs != ours)  # Its local suffix must match too.
        or (name != CUBIN and installed != kernels.get(JIT_CACHE, installed))
    ]


def _is_ignored(name: str, loader: str, in_use: bool) -> bool:
    """Later builds pass over a package of another version, where earlier ones refuse to import."""
    if in_use and os.environ.get(_BYPASS):
        return False
    return name not in (CUBIN, JIT_CACHE) or f"Ignoring incompatible {name} package" in loader


def _mismatch(name: str, installed: str, version: str, ignored: bool, loader: str) -> Problem:
    other = f"flashinfer-python {version}"
    if name != CUBIN and installed.partition("+")[0] == version.partition("+")[0]:
        other = f"the CUDA version of {JIT_CACHE}"
    effect = ", so FlashInfer ignores it and fetches or compiles kernels on first use" * ignored
    install = commands.for_cubins(version)
    if name != CUBIN:
        # A provider that this build knows nothing of can only be removed.
        is_known = name == JIT_CACHE or "get_jit_cache_providers" in loader
        install = commands.for_modules(version, loader, installed) if is_known else None
    ways = filter(None, (install, f"`pip uninstall {name} -y`"))
    return Problem(
        f"{name} {installed} does not match {other}{effect}. Run {', or '.join(ways)}.",
        fatal=not ignored,
    )


def _tvm_ffi(folders: list[str], build: BuildFiles, in_use: bool) -> Iterator[Problem]:
    wanted = packages.wanted_by_build(build, TVM_FFI)
    if wanted is None:
        return
    installed = packages.version_of(TVM_FFI, folders)
    if installed is None:
        if in_use and importlib.util.find_spec("tvm_ffi") is None:
            way_out = commands.way_to(TVM_FFI, wanted, folders)
            yield Problem(f"FlashInfer needs {TVM_FFI}, which is missing. {way_out}")
    elif parse_version(installed) and not wanted.contains(installed, prereleases=True):
        way_out = commands.way_to(TVM_FFI, wanted, folders)
        yield Problem(f"{TVM_FFI} {installed} is outside this FlashInfer's {wanted}. {way_out}")


def _switches() -> Iterator[Problem]:
    if os.environ.get(_BYPASS):
        yield Problem(
            f"{_BYPASS} is set, which lets FlashInfer load kernels from another version. "
            f"Run `unset {_BYPASS}`."
        )
