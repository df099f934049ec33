"""Reads the few files that matter out of a folder, a wheel or an sdist, into memory."""

import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fi_compat.errors import InputError

MAX_ARCHIVE_BYTES = 2 * 2**30
MAX_UNPACKED_BYTES = 8 * 2**30
MAX_READ_BYTES = 64 * 2**20

# zipfile raises RuntimeError for a password or an unknown compression.
UNREADABLE = (
    *(OSError, EOFError, RuntimeError, UnicodeError),
    *(zlib.error, zipfile.BadZipFile, tarfile.TarError),
)
_PACKAGE = "flashinfer/__init__.py"
_WANTED = re.compile(
    r"""
      flashinfer/( __init__ | _build_meta | artifacts | tllm_enums | autotuner(/autotuner)?
                 | jit/(env|fused_moe|cubin_loader) | fused_moe/[^/]+ )\.py
    | (flashinfer/data/)? csrc/( (.+/)?trtllm_(fused_moe_[^/]+|batched_gemm_runner)\.cuh?
                               | fused_moe/(trtllm|cutlass)_backend/.+\.cuh?
                               | nv_internal/.+/( deep_gemm/(compiler|runtime)\.cuh
                                                | fp8_blockscale_gemm_kernel\.cuh
                                                | moe_gemm_tma_ws_launcher\.inl
                                                | sm90_mma_array_\w+_mixed_input_\.hpp ) )
    | (flashinfer/data/)? include/flashinfer/trtllm/fused_moe/Routing[^/]+
    | version\.txt | PKG-INFO | flashinfer_python-[^/]+\.dist-info/METADATA
    """,
    re.VERBOSE,
)


@dataclass(frozen=True)
class BuildFiles:
    location: Path
    """The archive, or the folder that holds the `flashinfer` package."""
    label: str
    """The name of the top folder, which for a downloaded tag spells the tag."""
    texts: dict[str, str]
    """By path, relative to that top folder."""


def load(path: Path) -> BuildFiles:
    path = path.absolute()
    try:
        if path.is_dir():
            build = _folder(path)
        elif path.is_file():
            build = _archive(path)
        elif path.exists():
            raise OSError("it is not a regular file")
        else:
            raise InputError(f"{path} does not exist. Name a FlashInfer folder, wheel or sdist.")
    except UNREADABLE as error:
        raise unreadable(path, error) from error
    if not any(name.startswith("flashinfer/") for name in build.texts):
        raise InputError(
            f"{path} holds no FlashInfer. Name the `flashinfer` package, the folder around it "
            "(site-packages or a checkout), a wheel or an sdist."
        )
    return build


def unreadable(path: Path, error: Exception) -> InputError:
    reason = str(error).partition("\n")[0].rstrip(":") or "it ends early"
    return InputError(
        f"{path} cannot be read as a folder, wheel or sdist ({reason}). "
        "If it was cut short, download it again."
    )


def decode(data: bytes) -> str:
    return data.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _folder(path: Path) -> BuildFiles:
    root, package = path, path / "flashinfer"
    if not package.is_dir():
        if (path / "__init__.py").exists() and (
            path.name == "flashinfer" or (path / "fused_moe").is_dir()
        ):
            root, package = path.parent, path
        elif inside := sorted(path.glob(f"lib/python*/site-packages/{_PACKAGE}")):
            return _folder(inside[0].parent)
        else:
            return BuildFiles(path, path.name, {})

    found = {f"flashinfer/{name}": package / name for name in _list(package, "*.py", "*/*.py")}
    for part in ("csrc", "include/flashinfer/trtllm"):
        # Importing a checkout leaves empty folders in `data`, where a wheel has these files.
        found |= _native(package / "data", part) or _native(root, part)
    beside = _list(root, "version.txt", "PKG-INFO", "flashinfer_python-*.dist-info/METADATA")
    found |= {name: root / name for name in beside}
    found = {name: at for name, at in found.items() if _WANTED.fullmatch(name) and at.is_file()}
    size = sum(at.stat().st_size for at in found.values())
    refuse_beyond(path, size, MAX_READ_BYTES, "of MoE source")
    texts = {name: decode(at.read_bytes()) for name, at in found.items()}
    return BuildFiles(root, root.name, texts)


def _native(top: Path, part: str) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for folder, _, names in os.walk(top / part):
        prefix = Path(folder).relative_to(top).as_posix()
        names = [name for name in names if _WANTED.fullmatch(f"{prefix}/{name}")]
        found |= {f"{prefix}/{name}": Path(folder, name) for name in names}
    return found


def _list(folder: Path, *patterns: str) -> list[str]:
    return [at.relative_to(folder).as_posix() for glob in patterns for at in folder.glob(glob)]


def _archive(path: Path) -> BuildFiles:
    refuse_beyond(path, path.stat().st_size, MAX_ARCHIVE_BYTES, "as a file")
    members: dict[str, str] = {}
    total = 0
    for name, data in _zip_members(path) if _is_zip(path) else _tar_members(path):
        total += len(data)
        refuse_beyond(path, total, MAX_READ_BYTES, "of MoE source")
        members[name] = decode(data)
    packages = sorted((name for name in members if name.endswith(_PACKAGE)), key=len)
    top = packages[0].removesuffix(_PACKAGE) if packages else ""
    texts = {name.removeprefix(top): text for name, text in members.items() if name.startswith(top)}
    return BuildFiles(path, top.rstrip("/") or path.name, texts)


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(2) == b"PK"


def _wanted_member(name: str) -> bool:
    return any(_WANTED.fullmatch(part) for part in (name, name.partition("/")[2]))


def _zip_members(path: Path) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(path) as archive:
        entries = archive.infolist()
        refuse_beyond(path, sum(e.file_size for e in entries), MAX_UNPACKED_BYTES, "unpacked")
        for entry in entries:
            if _wanted_member(entry.filename):
                with archive.open(entry) as file:
                    yield entry.filename, file.read(MAX_READ_BYTES + 1)


def _tar_members(path: Path) -> Iterator[tuple[str, bytes]]:
    total = 0
    with tarfile.open(path) as archive:
        for entry in archive:
            total += entry.size
            refuse_beyond(path, total, MAX_UNPACKED_BYTES, "unpacked")
            name = entry.name.removeprefix("./")
            if entry.isfile() and _wanted_member(name) and (file := archive.extractfile(entry)):
                yield name, file.read(MAX_READ_BYTES + 1)
        # tarfile stops at the first header that it cannot read, and short of gzip's checksum.
        assert archive.fileobj is not None
        padding = archive.fileobj.read(MAX_READ_BYTES)
        if not padding or padding.strip(b"\0"):
            raise tarfile.ReadError("it does not end as a tar file does")


def refuse_beyond(path: Path | str, size: int, limit: int, how: str) -> None:
    if size > limit:
        raise InputError(
            f"{path} is over the limit of {limit // 2**20} MiB {how}, far beyond any "
            "release. If it is a genuine archive, unpack it and name the folder."
        )
