"""Finds what is wrong around an installed build, from package metadata and the environment."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import InvalidRequirement, Requirement

from fi_compat.probing.files import BuildFiles
from fi_compat.probing.identity import parse_version

_BYPASS = "FLASHINFER_DISABLE_VERSION_CHECK"
_NO_JIT = "FLASHINFER_DISABLE_JIT"
_UPSTREAM_INDEX = "https://flashinfer.ai/whl"
_CUBIN, _JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"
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
    folders = _folders(build, in_use)
    loader = build.texts.get("flashinfer/jit/env.py", "")
    companions = _installed((_CUBIN, _JIT_CACHE, *_providers(folders)), folders)
    stale = _stale(companions, version)
    checked = not (in_use and os.environ.get(_BYPASS))
    ignored = {name for name in stale if checked and _ignores(loader, name)}
    found = [
        _mismatch(name, companions[name], version or "", name in ignored, loader) for name in stale
    ]
    found += _tvm_ffi(folders, build, in_use)
    if in_use:
        usable = companions.keys() - ignored
        prebuilt = _JIT_CACHE in usable and (
            "get_jit_cache_providers" not in loader or bool(usable - {_CUBIN, _JIT_CACHE})
        )
        prebuilt |= any(build.location.glob("flashinfer/data/aot/fused_moe_trtllm_*/*.so"))
        found += _switches()
        found += [] if prebuilt else _compiler(_install(_JIT_CACHE, version or "", "", loader))
        found += _cache()
    return found


def companions_of(build: BuildFiles, in_use: bool) -> dict[str, str]:
    """The versions of the packages that FlashInfer's MoE path depends on. An archive has none."""
    if not build.location.is_dir():
        return {}
    folders = _folders(build, in_use)
    names = _CUBIN, _JIT_CACHE, *_providers(folders), "apache-tvm-ffi", "torch", "triton"
    return _installed(names, folders)


def packaged_binaries(build: BuildFiles, version: str | None) -> Path | None:
    """The folder of flashinfer-cubin's files, if this process's FlashInfer would take them."""
    for found in importlib.metadata.distributions(name=_CUBIN, path=_folders(build, True)):
        is_stale = _stale({_CUBIN: found.version}, version) and not os.environ.get(_BYPASS)
        return None if is_stale else Path(str(found.locate_file("flashinfer_cubin/cubins")))
    return None


def command_for_binaries(version: str | None) -> str:
    return _install(_CUBIN, version or "", "", "")


def workspace() -> Path:
    base = os.path.expanduser(os.environ.get("FLASHINFER_WORKSPACE_BASE") or "~")
    return Path(base, ".cache", "flashinfer").absolute()


def _folders(build: BuildFiles, in_use: bool) -> list[str]:
    return [str(build.location), *(sys.path if in_use else ())]


def _installed(names: Iterable[str], folders: list[str]) -> dict[str, str]:
    return {name: version for name in names if (version := _version_of(name, folders))}


def _version_of(name: str, folders: list[str]) -> str | None:
    for distribution in importlib.metadata.distributions(name=name, path=folders):
        if "Version" in distribution.metadata:
            return distribution.version
    return None


def _providers(folders: list[str]) -> list[str]:
    infos = (info.name for folder in folders for info in Path(folder).glob("flashinfer*-info"))
    names = {match[1] for info in infos if (match := _PROVIDER.match(info))}
    return sorted(name.lower().replace("_", "-") for name in names)


def _stale(companions: dict[str, str], version: str | None) -> list[str]:
    ours = parse_version(version or "")
    if ours is None or ours.public == _UNVERSIONED:  # FlashInfer does not check those either.
        return []
    return [
        name
        for name, installed in companions.items()
        if ((theirs := parse_version(installed)) and theirs.public != ours.public)
        or (name != _CUBIN and installed != companions.get(_JIT_CACHE, installed))
    ]


def _ignores(loader: str, name: str) -> bool:
    """Later builds pass over a package of another version, where earlier ones refuse to import."""
    if name in (_CUBIN, _JIT_CACHE):
        return f"Ignoring incompatible {name} package" in loader
    return True


def _mismatch(name: str, installed: str, version: str, ignored: bool, loader: str) -> Problem:
    other = f"flashinfer-python {version}"
    if installed.partition("+")[0] == version.partition("+")[0]:
        other = f"the CUDA version of {_JIT_CACHE}"
    effect = ", so FlashInfer ignores it and fetches or compiles kernels on first use" * ignored
    return Problem(
        f"{name} {installed} does not match {other}{effect}. "
        f"Run {_install(name, version, installed, loader)}, or `pip uninstall {name}`.",
        fatal=not ignored,
    )


def _install(name: str, version: str, installed: str, loader: str) -> str:
    """Spell the command that installs the companion package of this version."""
    if "get_jit_cache_providers" in loader and name != _CUBIN and _ignores(loader, name):
        return "`flashinfer download-kernels`"
    ours = parse_version(version)
    pin = f"=={ours.public}" if ours and ours.public != _UNVERSIONED else ""
    index = _UPSTREAM_INDEX + "/nightly" * bool(ours and ours.is_devrelease)
    command = f"`pip install {name}{pin} --index-url {index}"
    if name == _CUBIN:
        return f"{command}`"
    torch = _version_of("torch", sys.path) or ""
    if cuda := re.search(r"\+(cu\d+)", f"{installed} {torch}"):
        return f"{command}/{cuda[1]}`"
    return f"{command}/cuXYZ` (cuXYZ: your CUDA, such as cu130)"


def _tvm_ffi(folders: list[str], build: BuildFiles, in_use: bool) -> Iterator[Problem]:
    installed = _version_of("apache-tvm-ffi", folders)
    metadata = "\n".join(text for name, text in build.texts.items() if name.endswith("METADATA"))
    for line in re.findall(r"(?m)^Requires-Dist: *(apache.tvm.ffi\b.*)", metadata):
        try:
            wanted = Requirement(line)
        except InvalidRequirement:
            continue
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        way_out = f"Run `pip install 'apache-tvm-ffi{wanted.specifier}'`."
        if installed is None:
            if in_use and importlib.util.find_spec("tvm_ffi") is None:
                yield Problem(f"FlashInfer needs apache-tvm-ffi, which is missing. {way_out}")
        elif parse_version(installed) and not wanted.specifier.contains(
            installed, prereleases=True
        ):
            yield Problem(
                f"apache-tvm-ffi {installed} is outside this FlashInfer's range. {way_out}"
            )


def _switches() -> Iterator[Problem]:
    if os.environ.get(_BYPASS):
        yield Problem(
            f"{_BYPASS} is set, which lets FlashInfer load kernels from another version. "
            f"Run `unset {_BYPASS}`."
        )


def _compiler(install: str) -> Iterator[Problem]:
    if os.environ.get(_NO_JIT):
        yield Problem(
            f"FlashInfer has no prebuilt module, and {_NO_JIT} forbids compiling one. "
            f"Run `unset {_NO_JIT}`, or {install}."
        )
    # FlashInfer's own order: it looks on the PATH only if no toolkit is named.
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = f"{toolkit}/bin/nvcc" if toolkit else shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc"
    named = os.environ.get("FLASHINFER_NVCC", "").split()
    nvcc = named[0] if named else nvcc
    if not shutil.which(nvcc):
        unset = "`unset FLASHINFER_NVCC` and " * bool(named)
        yield Problem(
            f"FlashInfer has no prebuilt module, and no nvcc at {nvcc} to compile one. "
            f"Run {unset}`export CUDA_HOME=<your CUDA toolkit>`, or {install}."
        )


def _cache() -> Iterator[Problem]:
    cache = workspace()
    nearest = next(folder for folder in (cache, *cache.parents) if os.path.lexists(folder))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK | os.X_OK)):
        yield Problem(
            f"FlashInfer's cache {cache} cannot be written, which it needs even with prebuilt "
            "modules. Run `export FLASHINFER_WORKSPACE_BASE=<a writable folder>`."
        )
