"""How every command describes a build and a GPU."""

from collections.abc import Iterable
from typing import Any

from fi_compat import versions
from fi_compat.cli.document import Links
from fi_compat.features import Features
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.known_defects import DEFECTS
from fi_compat.versions.trtllm.eras import era_of, reads_logits_as_known


def build_text(build: Features) -> str:
    if build.status == "missing":
        return "not installed"
    remarks = [build.kind, build.commit and build.commit[:9]]
    remarks += ["broken"] * (build.status == "broken")
    remarks += [f"newer than {versions.NEWEST}, the newest known"] * versions.is_newer(build)
    return f"{build.version or 'unknown version'} ({', '.join(filter(None, remarks))})"


def companion_facts(build: Features) -> list[tuple[str, str]]:
    listed = ", ".join(f"{name} {version}" for name, version in build.companions.items())
    return [("Beside it", listed)] * bool(listed)


def defect_links(label: str, names: Iterable[str]) -> Links:
    return Links(label, {name: DEFECTS[name].link for name in names if name in DEFECTS})


def build_json(build: Features) -> dict[str, Any]:
    """All that was probed, but for `problems`, and what follows from it."""
    return {name: value for name, value in build.to_dict().items() if name != "problems"} | {
        "era": era_of(build).name if reads_logits_as_known(build) else None,
        "newer_than_known": versions.is_newer(build),
        "defects": [name for name, defect in DEFECTS.items() if defect.present_in(build)],
    }


def identity_json(build: Features) -> dict[str, Any]:
    names = "status", "version", "kind", "commit", "location", "problems"
    return {name: value for name, value in build.to_dict().items() if name in names}


def gpu_text(gpu: Gpu | None) -> str:
    return f"{gpu.name} ({gpu.architecture})" if gpu else "none"


def gpu_json(gpu: Gpu | None) -> dict[str, str] | None:
    return {"name": gpu.name, "architecture": gpu.architecture} if gpu else None
