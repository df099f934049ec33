"""What the rig's two builds share: a release's recipe, its include folders, and running ninja."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ninja

from tests.rig.native import headers
from tests.rig.releases import CACHE, cached, release

HERE = Path(__file__).parent
_BUNDLED = (
    "cccl/cub cccl/libcudacxx/include cccl/thrust csrc/nv_internal csrc/nv_internal/include "
    "include csrc cutlass/include cutlass/tools/util/include spdlog/include"
)


def toolkit():
    plan = subprocess.run(["nvcc", "--dryrun", "any.cu"], capture_output=True, text=True).stderr
    return Path(re.search(r"TOP=(.*)", plan)[1]).resolve()


def recipe(name, version, script, gpu):
    """Return what `script` prints under the release, and the folder that it was given."""

    def fill(folder):
        environment = os.environ | {
            "PYTHONPATH": str(release(version)),
            "FLASHINFER_CUDA_ARCH_LIST": gpu,
            "FLASHINFER_WORKSPACE_BASE": str(CACHE / "workspace"),
        }
        printed = subprocess.check_output([sys.executable, HERE / script, folder], env=environment)
        (folder / "spec.json").write_bytes(printed.splitlines()[-1])

    folder = cached(f"specs/{name}", fill)
    return json.loads((folder / "spec.json").read_text()), folder


def includes(version, more=()):
    data, cuda = release(version) / "flashinfer" / "data", toolkit()
    gemm, ffi, *libraries = headers.include_folders(version, cuda)
    # A copy, so that the command lines do not depend on which environment runs the build.
    ffi = cached(f"headers/ffi-{version}", lambda to: shutil.copytree(ffi, to, dirs_exist_ok=True))
    folders = [gemm, *(data / part for part in _BUNDLED.split()), *more, ffi, *libraries]
    folders += [cuda / "include", cuda / "include" / "cccl"]
    return " ".join(f"-I{shlex.quote(str(folder))}" for folder in folders if folder.exists())


def write_if_changed(path, text):
    if not path.exists() or path.read_text() != text:
        path.write_text(text)
    return path


def run_ninja(folder, text):
    write_if_changed(folder / "build.ninja", text)
    command = [Path(ninja.BIN_DIR) / "ninja", "-C", folder, "-j", str(os.cpu_count())]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"building {folder.name} failed:\n{done.stdout[-6000:]}")
