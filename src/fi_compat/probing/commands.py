"""Words the way to get a package that FlashInfer lacks, with a command only where one can work."""

import re
import shlex

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from fi_compat.probing import packages, pytorch
from fi_compat.probing.identity import parse_version

CUBIN, JIT_CACHE = "flashinfer-cubin", "flashinfer-jit-cache"
_UPSTREAM_INDEX = "https://flashinfer.ai/whl"
_LAST_CUBIN_ON_PYPI = Version("0.6.13")
_JIT_CACHE_TAGS = "cu128", "cu129", "cu130"


def way_to(name: str, wanted: SpecifierSet, folders: list[str]) -> str:
    """A sentence, whose command keeps to what installed packages, such as an engine, ask for."""
    others = packages.wanted_by_installed(name, folders)
    for who, theirs in others.items():
        if wanted and not _overlap(wanted, theirs):
            return (
                f"{who} needs {name}{theirs}, so no version suits both. Take another FlashInfer "
                "or another release of that package."
            )
    for theirs in others.values():
        wanted &= theirs
    pins = [each for each in wanted if each.operator == "==" and "*" not in each.version]
    return f"Run `pip install {shlex.quote(f'{name}{pins[0] if pins else wanted}')}`."


def for_cubins(version: str | None) -> str | None:
    """The command that installs the GEMM binaries of this version."""
    published = _published(version)
    if published is None:
        return None
    command = f"pip install {CUBIN}=={published} --no-deps"
    is_on_pypi = published <= _LAST_CUBIN_ON_PYPI and not published.is_devrelease
    return f"`{command}`" if is_on_pypi else f"`{command} --index-url {_index(published)}`"


def for_modules(version: str | None, loader: str, installed: str = "") -> str | None:
    """The command that installs prebuilt modules. `installed` is the version of those at hand."""
    published = _published(version)
    if published is None:
        return None
    if "get_jit_cache_providers" in loader and f"Ignoring incompatible {JIT_CACHE}" in loader:
        return "`flashinfer download-kernels`"
    torch = pytorch.installed()
    of_torch = "cu{}{}".format(*torch.cuda) if torch and torch.cuda else ""
    tags = [*re.findall(r"\+(cu\d+)", installed), of_torch]
    tag = next((each for each in tags if each in _JIT_CACHE_TAGS), None)
    return tag and f"`pip install {JIT_CACHE}=={published} --index-url {_index(published)}/{tag}`"


def _published(version: str | None) -> Version | None:
    """A build of one's own has no companions on any index."""
    parsed = parse_version(version or "")
    return None if parsed is None or parsed.local or not any(parsed.release) else parsed


def _index(version: Version) -> str:
    return _UPSTREAM_INDEX + "/nightly" * version.is_devrelease


def _overlap(first: SpecifierSet, second: SpecifierSet) -> bool:
    """Ranges that share a version share one of their bounds, or the next one above it."""
    both = first & second
    bounds = filter(None, (parse_version(each.version.removesuffix(".*")) for each in both))
    candidates = [text for each in bounds for text in (str(each), f"{each.base_version}.0.1")]
    return any(both.contains(each, prereleases=True) for each in (*candidates, "0"))
