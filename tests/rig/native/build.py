"""Builds the native module of one release for one level. No FlashInfer source is edited.

python -m tests.rig.native.build LEVEL VERSION...

LEVEL is launcher, hopper, or timing: hopper with the routing kernels optimised as in a release.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ninja
from filelock import FileLock

from tests.rig.native import headers
from tests.rig.releases import CACHE, Unavailable, cached, release

HERE = Path(__file__).parent
GEMM_RUNNER = "trtllm_batched_gemm_runner.cu"
NVCC_FLAGS = (
    "-w -O0 -Xcompiler -fPIC --expt-relaxed-constexpr -static-global-template-stub=false "
    "-gencode=arch=compute_90a,code=sm_90a"
)
# The routing files instantiate hundreds of kernels and dominate an optimised build. The register
# cap keeps their unoptimised code launchable with 1024 threads.
QUICK_ROUTING_FLAGS = "-Ofc=max --split-compile=2 -maxrregcount=64"
SLOW_TO_COMPILE = re.compile("routing_?(custom|deepseek|renormalize)", re.I)


def module_path(version, level):
    return CACHE / "native" / f"{version}-{level}" / "moe.so"


def build(version, level):
    """Bring the module up to date and return its path."""
    folder = module_path(version, level).parent
    if module_path(version, level).exists() and not (folder / "build.ninja").exists():
        return module_path(version, level)  # It came in a bundle, without its sources.
    if not shutil.which("nvcc"):
        raise Unavailable(f"the {level} level needs nvcc on PATH")
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        # Copies, so that another checkout of the same files finds the cache warm.
        for source in HERE.iterdir():
            if source.suffix in (".h", ".c", ".cpp", ".cu"):
                _write_if_changed(folder / source.name, source.read_text())
        _write_if_changed(folder / "build.ninja", _ninja_file(version, level))
        command = [Path(ninja.BIN_DIR) / "ninja", "-C", folder, "-j", str(os.cpu_count())]
        done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"building {version} failed:\n{done.stdout[-6000:]}")
    return module_path(version, level)


def _write_if_changed(path, text):
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def _toolkit():
    plan = subprocess.run(["nvcc", "--dryrun", "any.cu"], capture_output=True, text=True).stderr
    return Path(re.search(r"TOP=(.*)", plan)[1]).resolve()


def _spec(version):
    def fill(folder):
        environment = os.environ | {
            "PYTHONPATH": str(release(version)),
            "FLASHINFER_CUDA_ARCH_LIST": "10.0a",
            "FLASHINFER_WORKSPACE_BASE": str(CACHE / "workspace"),
        }
        printed = subprocess.check_output([sys.executable, HERE / "ask_spec.py"], env=environment)
        (folder / "spec.json").write_bytes(printed.splitlines()[-1])

    return json.loads((cached(f"specs/{version}", fill) / "spec.json").read_text())


def _includes(version, toolkit):
    data = release(version) / "flashinfer" / "data"
    bundled = (
        "cccl/cub cccl/libcudacxx/include cccl/thrust csrc/nv_internal csrc/nv_internal/include "
        "include csrc cutlass/include cutlass/tools/util/include spdlog/include"
    )
    gemm, ffi, *libraries = headers.include_folders(version, toolkit)
    # A copy, so that the command lines do not depend on which environment runs the build.
    ffi = cached(f"headers/ffi-{version}", lambda to: shutil.copytree(ffi, to, dirs_exist_ok=True))
    folders = [gemm, *(data / part for part in bundled.split()), ffi, *libraries]
    folders += [toolkit / "include", toolkit / "include" / "cccl"]
    return " ".join(f"-I{shlex.quote(str(folder))}" for folder in folders if folder.exists())


def _ninja_file(version, level):
    spec, toolkit = _spec(version), _toolkit()
    includes = _includes(version, toolkit)
    own = " ".join(flag for flag in spec["nvcc"] if not flag.startswith(("-gencode", "-O")))
    defines = " ".join(flag for flag in spec["nvcc"] if flag.startswith("-D"))
    defines += " -DRECORDING_DRIVER" * (level == "launcher")
    nvcc = f"nvcc {includes} {NVCC_FLAGS} {own}"
    cxx = f"g++ {includes} -w -fPIC"

    steps = {"stand_in_gemm.cu": "nvcc -O2 -arch=sm_90 -Xcompiler -fPIC"}
    for source in spec["sources"]:
        if source.endswith(GEMM_RUNNER):
            seam = "launch" if headers.has_kernel_table(version) else "runner"
            steps[f"replace_{seam}.cpp"] = f"{cxx} -std=c++17 {defines}"
        elif not source.endswith(".cu"):
            steps[source] = f"{cxx} {' '.join(spec['cxx'])} -O0"
        elif level == "launcher":
            steps[source] = f"{nvcc} -fdevice-syntax-only"
        else:
            quick = level != "timing" and SLOW_TO_COMPILE.search(source)
            steps[source] = f"{nvcc} {QUICK_ROUTING_FLAGS}" if quick else nvcc
    if level == "launcher":
        steps["idle_runtime.c"] = "gcc -fPIC"
        steps["recording_driver.c"] = f"gcc -fPIC {includes}"
        libraries = "-Wl,-Bsymbolic"
    else:
        steps["claim_blackwell.cpp"] = cxx
        libraries = f"-Wl,--wrap=cudaDeviceGetAttribute -L{toolkit}/lib64 -lcudart"

    lines = ["rule compile", " command = $compiler -c $in -o $out"]
    lines += ["rule link", f" command = g++ -shared -s $in {libraries} -o $out"]
    objects = []
    for source, compiler in steps.items():
        path = Path(source)
        objects.append(f"{path.parent.name}-{path.stem}.o".lstrip("-"))
        shared = "" if path.is_absolute() else " | stand_in_gemm.h report_gemm.h"
        escaped = source.replace(" ", "$ ")
        lines += [f"build {objects[-1]}: compile {escaped}{shared}", f" compiler = {compiler}"]
    return "\n".join([*lines, f"build moe.so: link {' '.join(objects)}", ""])


if __name__ == "__main__":
    for name in sys.argv[2:]:
        print(build(name, sys.argv[1]), flush=True)
