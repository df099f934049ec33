"""Real builds for the tests that only read them, and altered copies of their source."""

import functools

import fi_compat as fc
from fi_compat.probing import files
from tests.rig.releases import release


@functools.cache
def features_of(version):
    return fc.probe(release(version))


@functools.cache
def _texts(version):
    return files.load(release(version)).texts


def copy_of(version, folder, edit=lambda name, text: text):
    """Write what the probe reads. `edit` returns the new text, or None to drop a file."""
    for name, original in _texts(version).items():
        path = folder / (
            f"flashinfer/data/{name}" if name.startswith(("csrc", "include")) else name
        )
        if (text := edit(name, original)) is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    return folder


def stamped(version):
    """An edit that changes only what the build calls itself."""
    return lambda name, text: f'__version__ = "{version}"' if "_build_meta" in name else text
