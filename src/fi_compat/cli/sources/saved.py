"""Opens a report that `fi-compat report --json` saved. Nothing in it is taken on trust."""

import codecs
import json
import types
import typing
from collections.abc import Iterator
from pathlib import Path

from fi_compat.errors import InputError
from fi_compat.features import Features, Table

SCHEMA = 1
MAX_REPORT_BYTES = 16 * 2**20
_REQUIRED = "status", "version", "parameters", "required", "enums", "limits", "markers"
_HOW = "Save one with `fi-compat report --json`."


def is_report(path: Path) -> bool:
    if not path.is_file():
        return path.is_fifo()  # As in `<(ssh host fi-compat report --json)`.
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except OSError:
        return False
    # PowerShell's `>` writes UTF-16.
    filler = b"\0 \t\r\n" + codecs.BOM_UTF8 + codecs.BOM_UTF16
    return path.suffix.lower() == ".json" or start.lstrip(filler).startswith(b"{")


def load(path: Path) -> Features:
    """Return the build that was probed. The plans in the report are made anew from it."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_REPORT_BYTES + 1)
        if len(data) > MAX_REPORT_BYTES:
            raise ValueError(f"over the limit of {MAX_REPORT_BYTES // 2**20} MiB")
        report = json.loads(data)
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{path} cannot be read as a JSON report ({error}). {_HOW}") from error

    if not isinstance(report, dict) or not _fits(report.get("schema"), int) or report["schema"] < 1:
        raise InputError(f"{path} is not a report: it has no schema number. {_HOW}")
    if report["schema"] > SCHEMA:
        raise InputError(
            f"{path} has schema {report['schema']}, and this fi_compat reads up to {SCHEMA}. "
            "Upgrade fi_compat."
        )
    build = report.get("flashinfer")
    if not isinstance(build, dict):
        raise InputError(f"{path} is not a report: it has no `flashinfer` object. {_HOW}")
    build["problems"] = report.get("problems", [])
    if name := next(_altered(build), None):
        raise InputError(f"{path} is not a whole report: `{name}` is missing or altered. {_HOW}")
    return Features.from_dict(build)


def _altered(build: dict[str, typing.Any]) -> Iterator[str]:
    """Name the fields that no probe wrote. Only the first name may be asked for."""
    for name, kind in typing.get_type_hints(Features).items():
        if not (_fits(build[name], kind) if name in build else name not in _REQUIRED):
            yield name
    if build["status"] == "ok" and not build["parameters"]:
        yield "parameters"
    if not build["parameters"].keys() <= build["required"].keys():
        yield "required"
    tiers = [each or [[0, 0]] for each in build["limits"].values()]
    if not all(0 < top_k <= experts - 4 for each in tiers for experts, top_k in each):
        yield "limits"


def _fits(value: object, kind: object) -> bool:
    """Is this JSON value of the type that a field of `Features` declares?"""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is typing.Literal:
        return value in parts
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, part) for part in parts)
    if origin is Table:
        return isinstance(value, dict) and all(_fits(item, parts[0]) for item in value.values())
    if origin is tuple:
        if not isinstance(value, list):
            return False
        parts = parts[:1] * len(value) if parts[-1] is ... else parts
        return len(value) == len(parts) and all(map(_fits, value, parts))
    return type(value) is kind
