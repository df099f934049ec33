"""Finds whether the installed build has its GEMM's headers and binaries, or must download them."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from fi_compat.probing import caches, identity, installation
from fi_compat.probing.files import BuildFiles

_HEADER = "include/flashinferMetaInfo.h"


class Missing(NamedTuple):
    folder: Path
    """Where FlashInfer looks."""
    address: str | None
    """The file that it would download first."""


def missing(build: BuildFiles, version: str | None) -> Missing | None:
    """None if they are all here, or if the source does not say where they lie."""
    artifact = identity.artifact_path(build)
    if artifact is None:
        return None
    folder = _cubin_folder(build, version) / artifact
    if _is_complete(folder):
        return None
    loader = build.texts.get("flashinfer/jit/cubin_loader.py", "")
    default = re.search(r"""["']FLASHINFER_CUBINS_REPOSITORY["'],\s*["']([^"']+)""", loader)
    server = os.environ.get("FLASHINFER_CUBINS_REPOSITORY") or (default[1] if default else None)
    return Missing(folder, server and f"{server.rstrip('/')}/{artifact}/{_HEADER}")


def _cubin_folder(build: BuildFiles, version: str | None) -> Path:
    """Older builds take the package before the variable, and newer ones the variable first."""
    named = os.environ.get("FLASHINFER_CUBIN_DIR")
    places = [installation.packaged_binaries(build, version), Path(named) if named else None]
    if "overrides the installed flashinfer-cubin" in build.texts.get("flashinfer/jit/env.py", ""):
        places.reverse()
    return next(filter(None, places), caches.of_flashinfer() / "cubins")


def _is_complete(folder: Path) -> bool:
    """A cache that was filled by running a model has only the tile sizes that the run reached."""
    listing = folder / "checksums.txt"
    if not listing.is_file():
        return (folder / _HEADER).is_file() and any(folder.glob("*.cubin"))
    names = re.findall(r"\S+\.(?:cubin|h)\b", listing.read_text(errors="replace"))
    return all((folder / name).is_file() for name in (_HEADER, *names))
