"""Whether the installed FlashInfer can get the files that its kernels need at run time."""

import importlib.util
import os
from collections.abc import Iterator

from fi_compat.probing import binaries, commands
from fi_compat.probing.files import BuildFiles

_NO_DOWNLOAD = "FLASHINFER_NO_DOWNLOAD"
_PATIENCE_SECONDS = 5


def problems(
    build: BuildFiles, version: str | None, offline: bool, ask_server: bool
) -> Iterator[str]:
    lack = binaries.missing(build, version)
    if lack is None:
        return
    hindrance = None
    if offline or os.environ.get(_NO_DOWNLOAD):
        hindrance = "--offline is given" if offline else f"{_NO_DOWNLOAD} is set"
    elif ask_server and lack.address:
        hindrance = _failure_to_fetch(lack.address)
    if hindrance:
        ways = commands.for_cubins(version), "`flashinfer download-cubin` while there is a network"
        yield (
            f"FlashInfer's MoE headers and cubins are not all in {lack.folder}, and cannot be "
            f"downloaded: {hindrance}. Run {', or '.join(filter(None, ways))}."
        )


def _failure_to_fetch(address: str) -> str | None:
    if "://" not in address:  # FlashInfer copies from a folder too.
        return None if os.path.isfile(address) else f"{address} does not exist"
    # FlashInfer requires this package and downloads with it, so the same proxies and logins apply.
    if importlib.util.find_spec("requests") is None:
        return "requests is not installed"
    import requests

    try:
        with requests.get(address, timeout=_PATIENCE_SECONDS, stream=True) as response:
            return None if response.ok else f"their server answers {response.status_code}"
    except (OSError, ValueError) as error:  # Its text may show a password.
        return f"their server cannot be reached ({type(error).__name__})"
