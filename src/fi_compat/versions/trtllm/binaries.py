"""Dates a build's closed GEMM binaries, whose fixes show only in the name of their artifact."""

from packaging.version import Version

from fi_compat.features import Features
from fi_compat.versions import release_of

# Each artifact, and the first release that has it or came after it. A nightly or a release
# candidate often has the binaries of another release than its number suggests.
_FIRST_RELEASE = {
    "batched_gemm-074aec4-cc00b23": "0.4.1",
    "batched_gemm-0d28130-add42d1": "0.5.2",
    "batched_gemm-0d28130-7b26988": "0.5.3",
    "batched_gemm-0d275a2-9936841": "0.6.0",
    "batched_gemm-332ffef-9936841": "0.6.2",
    "batched_gemm-2a674db-79e4d37": "0.6.3",
    "batched_gemm-2a674db-3a84a12": "0.6.4",
    "batched_gemm-b3c1646-c111d7c": "0.6.5",
    "batched_gemm-4daf11e-c111d7c": "0.6.8",
    "batched_gemm-5ee61af-2b9855b": "0.6.8",
    "batched_gemm-4fc8a68-6743435": "0.6.11",
    "batched_gemm-91e0ba0-da44fdf": "0.6.12",
    "batched_gemm-91e0ba0-896b90b": "0.6.13",
    "batched_gemm-dd6d23e-721ae60": "0.6.14",
    "batched_gemm-da58956-b4ac80e": "0.6.15",
    "batched_gemm-3d40263-3e19f0a": "0.6.16",
    "batched_gemm-fa419f4-31ee4e5": "0.6.18",
    "batched_gemm-fdba669-16ba8ed": "0.7.2.post1",
}


def are_from(features: Features, first: str, first_good: str) -> bool | None:
    """Do they date from `first` or later, and before `first_good`? None if nothing dates them.

    The build's own version dates an artifact that is not listed.
    """
    listed = _FIRST_RELEASE.get(features.artifact or "")
    release = Version(listed) if listed else release_of(features)
    if release is None or release == Version("0.0.0"):
        return None
    return Version(first) <= release < Version(first_good)


def have_only_fp4_tiles_of_512(features: Features) -> bool:
    return are_from(features, "0", "0.6.5") is not False
