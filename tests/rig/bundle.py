"""Packs what the hopper level needs, for a GPU machine that has no network or no time to compile.

python -m tests.rig.bundle FILE.tar.xz [VERSION...]
Unpack it there, and point FI_COMPAT_RIG_CACHE at the folder.
"""

import sys
import tarfile

from tests.rig.matrix import PINS
from tests.rig.native.build import build
from tests.rig.releases import CACHE, release
from tests.rig.trained_layer import PATH as TRAINED_LAYER


def _needed(path, folder):
    name = path.relative_to(folder).as_posix()
    if name.startswith("flashinfer/data/"):
        return "trtllm" in name and any(
            part in name for part in ("fused_moe", "batched_gemm_runner")
        )
    if name.startswith("flashinfer/experimental/") and path.stat().st_size > 2**16:
        return False
    return (path.suffix == ".py" and path.stat().st_size < 2**20) or path.name == "METADATA"


def bundle(target, versions):
    with tarfile.open(target, "w:xz", preset=6) as archive:
        if TRAINED_LAYER.exists():
            archive.add(TRAINED_LAYER, TRAINED_LAYER.name)
        for version in versions:
            folder = release(version)
            files = [path for path in folder.rglob("*") if path.is_file() and _needed(path, folder)]
            for path in [*sorted(files), build(version, "hopper")]:
                archive.add(path, path.relative_to(CACHE))


if __name__ == "__main__":
    bundle(sys.argv[1], sys.argv[2:] or [pin.version for pin in PINS.values() if pin.hopper])
