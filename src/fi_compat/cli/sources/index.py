"""Lists and streams the files that pip's indexes and find-links publish. None is built.

No address is shown beyond its host, and no library's message: either may hold a token.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, cast

import httpx2
from packaging.version import Version
from unearth.collector import collect_links_from_location
from unearth.evaluator import Evaluator
from unearth.fetchers import Fetcher, PyPIClient
from unearth.link import SUPPORTED_HASHES, Link

from fi_compat.cli.sources.client import TRANSIENT_STATUSES, client_for
from fi_compat.cli.sources.pip_settings import Settings
from fi_compat.cli.sources.project import PROJECT, cannot_download
from fi_compat.errors import InputError


class File(NamedTuple):
    version: Version
    link: Link

    def hash(self) -> tuple[str, str | None]:
        """An algorithm, and the digest that the index announces for it, if any."""
        for name, digests in (self.link.hash_option or {}).items():
            if name in SUPPORTED_HASHES:
                return name, digests[0]
        return "sha256", None


class Index:
    def __init__(self, settings: Settings, client: PyPIClient) -> None:
        self._client, self._cutoff = client, settings.cutoff
        client.event_hooks["response"].append(_raise_for_refusal)
        self.files: list[File] = []
        self.failures: list[str] = []
        """One `host: cause` for each index that did not answer."""
        pages = [f"{index.rstrip('/')}/{PROJECT}/" for index in settings.indexes]
        for place in dict.fromkeys([*settings.find_links, *pages]):
            try:
                self.files.extend(self._files_at(place, is_find_links=place not in pages))
            except Exception as error:  # noqa: BLE001 (another place may have the file)
                host = re.sub(r"^\w+://(?:[^/]*@)?([^/?#]*).*", r"\1", place)
                self.failures.append(f"{host or place}: {_cause(error)}")

    def _files_at(self, place: str, is_find_links: bool) -> Iterator[File]:
        url = place if re.match(r"\w+:/", place) else Path(place).expanduser().absolute().as_uri()
        fetcher, evaluator = cast(Fetcher, self._client), Evaluator(PROJECT)
        for link in collect_links_from_location(fetcher, Link(url), expand=is_find_links):
            # By name alone, so that yanks and requires-python hide nothing. unearth ends a path
            # at its last @.
            package = evaluator.evaluate_link(Link(link.url.replace("@", "%40")))
            limit = None if link.is_file else self._cutoff
            if package and (not limit or (link.upload_time and link.upload_time < limit)):
                yield File(Version(str(package.version)), link)

    @contextlib.contextmanager
    def open(self, file: File) -> Iterator[tuple[int | None, Iterator[bytes]]]:
        """Yield the size that the index announces, and the bytes."""
        url, as_is = file.link.url_without_fragment, {"Accept-Encoding": "identity"}
        with contextlib.ExitStack() as stack:
            try:
                response = stack.enter_context(self._client.get_stream(url, headers=as_is))
                size = response.raise_for_status().headers.get("Content-Length", "")
            except Exception as error:  # noqa: BLE001
                raise cannot_download(f"its file is not served ({_cause(error)})") from None
            try:
                yield int(size) if size.isdecimal() else None, response.iter_raw()
            except httpx2.TransportError:
                raise InputError(
                    f"The download of {PROJECT} {file.version} broke off after "
                    f"{response.num_bytes_downloaded:,} bytes. Try again."
                ) from None


@contextlib.contextmanager
def connect() -> Iterator[Index]:
    settings = Settings()
    with client_for(settings) as client:
        yield Index(settings, client)


def _raise_for_refusal(response: httpx2.Response) -> None:
    """unearth would skip an index that refuses, as if it had no such project."""
    if response.is_error and response.status_code != 404:
        response.raise_for_status()


def _cause(error: Exception) -> str:
    match error:
        case httpx2.HTTPStatusError(response=httpx2.Response(status_code=status)):
            meanings = dict.fromkeys(TRANSIENT_STATUSES, "it keeps answering with an error, ")
            meanings[401] = "it asks for credentials, "
            return f"{meanings.get(status, '')}HTTP {status}"
        case httpx2.ProxyError():
            return "the proxy cannot be reached"
        case httpx2.TimeoutException():
            return "it timed out"
        case httpx2.TransportError():
            return "its certificate was not accepted" if "SSL" in str(error) else "no connection"
    return str(error) if isinstance(error, InputError) else type(error).__name__
