"""Names a build: its version, what kind of build it is, and its commit."""

import re
from pathlib import Path
from typing import NamedTuple

from packaging.version import InvalidVersion, Version

from fi_compat.probing.files import BuildFiles

_NIGHTLY_TAG = re.compile(r"nightly-v(\d+(?:\.\d+)*)(?:\.?(?:rc|post)\d+)?-(\d{8})")


class Identity(NamedTuple):
    version: str | None
    kind: str | None
    commit: str | None


def parse_version(text: str) -> Version | None:
    """Read a version as pip or a git tag spells it: `v0.6.3`, `nightly-v0.4.1-20251027`."""
    if tag := _NIGHTLY_TAG.search(text):
        text = f"{tag[1]}.dev{tag[2]}"
    try:
        return Version(text)
    except InvalidVersion:
        return None


def read(build: BuildFiles) -> Identity:
    stamp = build.texts.get("flashinfer/_build_meta.py", "")
    metadata = (text for name, text in build.texts.items() if name.endswith(("METADATA", "-INFO")))
    commit = _first(r"__git_(?:version|commit)__ *= *['\"]([0-9a-f]{7,40})", stamp)
    built = _first(r"__version__ *= *['\"]([^'\"]+)", stamp) or _first(
        r"(?m)^Version: *(\S+)", "\n".join(metadata)
    )
    if built:
        version = parse_version(built)
        return Identity(str(version or built), _kind(version), commit)

    # A checkout's version.txt names the last release, whatever has been merged since.
    commit, tags = _git_head(build.location / ".git")
    nightly = _NIGHTLY_TAG.search(" ".join([*tags, build.label]))
    version = parse_version(nightly[0] if nightly else build.texts.get("version.txt", ""))
    return Identity(str(version) if version else None, "nightly" if nightly else "checkout", commit)


def _first(pattern: str, text: str) -> str | None:
    match = re.search(pattern, text)
    return match[1] if match else None


def _kind(version: Version | None) -> str:
    if version is None:
        return "local"
    if version.is_devrelease:
        return "nightly"
    if version.local:
        return "local"
    if version.is_prerelease:
        return "candidate"
    return "post" if version.is_postrelease else "release"


def _git_head(git: Path) -> tuple[str | None, list[str]]:
    """Return the checked-out commit and the refs that point at it, without running git."""
    try:
        head = (git / "HEAD").read_text().strip()
        packed = (git / "packed-refs").read_text() if (git / "packed-refs").exists() else ""
        loose = [path for path in git.glob("refs/*/*") if path.is_file()]
        entries = re.findall(r"(?m)^(\w+) (\S+)(?:\n\^(\w+))?", packed)
        refs = {name: peeled or target for target, name, peeled in entries}
        refs |= {path.relative_to(git).as_posix(): path.read_text().strip() for path in loose}
    except (OSError, UnicodeDecodeError):
        return None, []
    commit = refs.get(head.removeprefix("ref: ")) if head.startswith("ref: ") else head
    return commit, sorted(name for name, target in refs.items() if target == commit)


def artifact_path(build: BuildFiles) -> str | None:
    """Where the closed GEMM binaries lie, on their server and in a cache. It ends in their name."""
    pattern = r"""TRTLLM_GEN_BMM\b[^=]*=[\s(]*["'](\w+/batched_gemm-[\w-]+)"""
    found = re.search(pattern, build.texts.get("flashinfer/artifacts.py", ""))
    return found[1] if found else None
