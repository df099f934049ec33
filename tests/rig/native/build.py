"""Builds the native module of one release for one level. No FlashInfer source is edited.

python -m tests.rig.native.build LEVEL VERSION...

LEVEL is launcher, hopper, or timing: hopper with the routing kernels optimised as in a release.
"""

import re
import shutil
import sys
from pathlib import Path

from filelock import FileLock

from tests.rig.native import headers, toolchain
from tests.rig.releases import CACHE, Unavailable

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
        for source in toolchain.HERE.iterdir():
            if source.suffix in (".h", ".c", ".cpp", ".cu"):
                toolchain.write_if_changed(folder / source.name, source.read_text())
        toolchain.run_ninja(folder, _ninja_file(version, level))
    return module_path(version, level)


def _ninja_file(version, level):
    spec, _ = toolchain.recipe(version, version, "ask_spec.py", "10.0a")
    includes = toolchain.includes(version)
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
        libraries = f"-Wl,--wrap=cudaDeviceGetAttribute -L{toolchain.toolkit()}/lib64 -lcudart"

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
