"""unearth's HTTP client, with pip's certificates, proxy, credentials and retries."""

import contextlib
import logging
import os
import ssl
import time

import certifi
import httpx2
import truststore
from unearth import auth
from unearth.fetchers import PyPIClient

from fi_compat.cli.sources.pip_settings import Settings
from fi_compat.cli.sources.project import cannot_download
from fi_compat.errors import InputError

TRANSIENT_STATUSES = (500, 502, 503, 520, 527)


def client_for(settings: Settings) -> PyPIClient:
    logging.getLogger("unearth").setLevel(logging.CRITICAL)  # An address may hold a token.
    # Unless it is named, Python refuses a netrc that others can read. pip accepts it.
    os.environ.setdefault("NETRC", os.path.expanduser("~/.netrc"))
    auth.KEYRING_DISABLED = not settings.uses_keyring
    transport, trusted = _Transport(settings), settings.trusted_hosts
    try:
        return PyPIClient(
            transport=transport,
            mounts={f"all://{host}": transport for host in trusted},
            trusted_hosts=trusted,
            timeout=settings.timeout,
            follow_redirects=True,
        )
    except (ValueError, httpx2.InvalidURL):
        hosts = " ".join(host.rpartition("@")[2] for host in trusted)
        raise cannot_download(
            f"pip's trusted-host takes HOST or HOST:PORT, not {hosts!r}"
        ) from None


class _Transport(httpx2.BaseTransport):
    """Replaces unearth's transports, which never retry, and reach trusted hosts with no proxy."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._login = auth.MultiDomainBasicAuth(prompting=False, index_urls=settings.indexes)
        self._clients: dict[bool, httpx2.Client] = {}

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        for attempt in range(self._settings.retries):
            pause = ""
            with contextlib.suppress(httpx2.TransportError):
                response = self._send(request)
                status, pause = response.status_code, response.headers.get("Retry-After", "")
                if status not in TRANSIENT_STATUSES and not (status == 429 and pause):
                    return response
                response.close()
            time.sleep(int(pause) if pause.isdecimal() else min(2**attempt / 4, 120))
        return self._send(request)

    def _send(self, request: httpx2.Request) -> httpx2.Response:
        host, is_https = request.url.host, request.url.scheme == "https"
        port = request.url.port or (443 if is_https else 80)
        verify = is_https and not {host, f"{host}:{port}"} & {*self._settings.trusted_hosts}
        # httpx2 raises alike for a dead proxy and a dead index, so note which one it dials.
        dialled: dict[str, object] = {}
        request.extensions["trace"] = lambda event, details: dialled.update(details)
        try:
            return self._client(verify).send(request, stream=True)
        except httpx2.ConnectError as error:
            if "ssl_context" in dialled or (dialled["host"], dialled["port"]) == (host, port):
                raise
            raise httpx2.ProxyError("no connection") from error

    def _client(self, verify: bool) -> httpx2.Client:
        if verify not in self._clients:
            self._clients[verify] = httpx2.Client(
                auth=self._login,
                verify=_tls(self._settings, verify),
                proxy=self._settings.proxy,
                trust_env=self._settings.uses_proxy_variables,
            )
        return self._clients[verify]

    def close(self) -> None:
        for client in self._clients.values():
            client.close()


def _tls(settings: Settings, verify: bool) -> ssl.SSLContext:
    context = truststore.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if not verify:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        for path in (certifi.where(), *settings.authorities) if verify else ():
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path,)))
        if path := settings.client_cert:
            context.load_cert_chain(path)
    except OSError as error:
        raise InputError(f"the certificate {path} cannot be loaded: {error.strerror}") from error
    return context
