"""Unpacks an engine's published wheel into the rig's cache, beside the packages that it imports."""

import hashlib
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.rig.releases import cached, downloaded

_REQUIREMENTS = Path(__file__).parent / "requirements"


def folders(engine):
    """Return what to put on the path. A release without a list of its own takes the newest's."""
    own = _REQUIREMENTS / f"{engine.name}-{engine.version}.txt"
    lists = own if own.exists() else _REQUIREMENTS / f"{engine.name}.txt"
    return [python_of(engine), _installed(lists), _installed(_REQUIREMENTS / "common.txt")]


def python_of(engine):
    """The compiled operations are left out: they need CUDA, and the engine's own torch."""

    def fill(folder):
        wanted = f"{engine.name}=={engine.version}"
        with downloaded(wanted, "--only-binary=:all:") as path, zipfile.ZipFile(path) as wheel:
            texts = [each for each in wheel.infolist() if not _is_compiled(each)]
            wheel.extractall(folder, texts)

    return cached(f"engines/{engine.name}-{engine.version}", fill)


def _is_compiled(member):
    return member.filename.endswith((".so", ".cubin")) or member.file_size > 2**22


def _installed(requirements):
    def fill(folder):
        options = "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:", "--target", folder
        command = sys.executable, "-m", "pip", "install", *options, "-r", requirements
        subprocess.run(command, check=True)

    digest = hashlib.sha256(requirements.read_bytes() + sys.version.encode()).hexdigest()[:12]
    return cached(f"engines/{requirements.stem}-needs-{digest}", fill)
