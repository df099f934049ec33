"""Packs what a level needs, for a GPU machine that has no network or no time to compile.

python -m tests.rig.bundle hopper|cutlass FILE.tar.xz [VERSION...]
Unpack it there, and point FI_COMPAT_RIG_CACHE at the folder.
"""

import sys
import tarfile

from fi_compat.probing import files
from tests.rig.matrix import PINS
from tests.rig.native import build_cutlass
from tests.rig.native.build import build
from tests.rig.releases import CACHE, release
from tests.rig.trained_layer import PATH as TRAINED_LAYER


def _needed(path, folder, probed):
    name = path.relative_to(folder).as_posix()
    if name.startswith("flashinfer/data/"):
        # The probe's files, and the headers that the block FP8 GEMM is compiled from at run time.
        return name in probed or "/deep_gemm/" in name
    if name.startswith("flashinfer/experimental/") and path.stat().st_size > 2**16:
        return False
    return (path.suffix == ".py" and path.stat().st_size < 2**20) or path.name == "METADATA"


def bundle(level, target, versions):
    with tarfile.open(target, "w:xz", preset=6) as archive:
        if TRAINED_LAYER.exists():
            archive.add(TRAINED_LAYER, TRAINED_LAYER.name)
        for version in versions:
            folder = release(version)
            probed = {f"flashinfer/data/{name}" for name in files.load(folder).texts}
            found = (p for p in folder.rglob("*") if p.is_file() and _needed(p, folder, probed))
            module = build_cutlass.build(version) if level == "cutlass" else build(version, level)
            for path in [*sorted(found), module]:
                archive.add(path, path.relative_to(CACHE))


if __name__ == "__main__":
    level, target, *named = sys.argv[1:]
    bundle(level, target, named or [pin.version for pin in PINS.values() if level in pin.levels])
