"""Reads the settings that `pip download` would go by."""

import configparser
import os
import re
import subprocess
import sys
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from typing import TypeVar

from unearth import PackageFinder

from fi_compat.cli.sources.project import cannot_download

T = TypeVar("T")
_ALIASES = {"default-timeout": "timeout", "pypi-url": "index-url"}


class Settings:
    def __init__(self) -> None:
        self._values = _values()
        get = self._values.get
        first = get("index-url") or PackageFinder().sources[0]["url"]  # pip's default too.
        indexes = f"{first} {get('extra-index-url', '')}"
        self.indexes = [] if self._parsed("no-index", _flag, False) else indexes.split()
        self.find_links = get("find-links", "").split()
        self.cutoff = self._parsed("uploaded-prior-to", _moment, None)
        self.trusted_hosts = get("trusted-host", "").lower().split()
        bundles = map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"))
        self.authorities = [os.path.expanduser(path) for path in (get("cert"), *bundles) if path]
        self.client_cert = os.path.expanduser(get("client-cert", ""))
        self.proxy = self._parsed("proxy", lambda to: to if "://" in to else f"http://{to}", None)
        self.uses_proxy_variables = not self._parsed("no-proxy-env", _flag, False)
        self.uses_keyring = get("keyring-provider") != "disabled"
        self.timeout = self._parsed("timeout", float, 15.0)
        self.retries = self._parsed("retries", int, 5)

    def _parsed(self, name: str, parse: Callable[[str], T], default: T) -> T:
        try:
            return parse(self._values[name]) if name in self._values else default
        except ValueError:
            wrong = f"{self._values[name]!r} is no valid {name}; see `pip config debug`"
            raise cannot_download(wrong) from None


def _values() -> dict[str, str]:
    """PIP_* variables override [download], which overrides [global]. An empty value is unset."""
    parser = configparser.RawConfigParser(strict=False)
    parser.optionxform = _option  # type: ignore[assignment]
    parser.read(_files())
    layers = [parser.items(name) for name in ("global", "download") if name in parser]
    layers += [[(_option(k[4:]), v) for k, v in os.environ.items() if k.startswith("PIP_")]]
    return {name: value for layer in layers for name, value in layer if value}


def _files() -> list[str]:
    """Ask pip for its files, weakest first. `pip config list` does not say which value wins."""
    named = (path := os.environ.get("PIP_CONFIG_FILE", "")) and os.path.abspath(path)
    if named == os.devnull:
        return []
    done = subprocess.run(
        [sys.executable, "-m", "pip", "config", "debug"],
        env=os.environ | {"PIP_CONFIG_FILE": named, "PIP_QUIET": "0", "PIP_ISOLATED": "0"},
        errors="surrogateescape",
        cwd=sys.prefix,  # Python would prefer a pip.py in the user's folder.
        capture_output=True,
        text=True,
    )
    if done.returncode:  # What pip wrote is not shown: it may quote a password.
        raise cannot_download("pip is missing or rejects its configuration; see `pip config debug`")
    groups = dict(re.findall(r"^(\w+):\n((?: .*\n)*)", done.stdout, re.MULTILINE))
    ranked = "".join(groups.get(kind, "") for kind in ("global", "user", "site", "env"))
    return re.findall(r"^  (.+), exists: True$", ranked, re.MULTILINE)


def _option(spelling: str) -> str:
    name = spelling.lower().replace("_", "-").removeprefix("--")
    return _ALIASES.get(name, name)


def _flag(text: str) -> bool:
    if not re.fullmatch("y|yes|t|true|on|1|n|no|f|false|off|0", text.lower()):
        raise ValueError(text)
    return text.lower() in ("y", "yes", "t", "true", "on", "1")


def _moment(text: str) -> datetime:
    if days := re.fullmatch(r"P(\d+)D", text):
        return datetime.now(timezone.utc) - timedelta(int(days[1]))
    return datetime.fromisoformat(text.replace("Z", "+00:00")).astimezone()
