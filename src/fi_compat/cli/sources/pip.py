"""Runs `pip download` for one wheel. pip never gets an sdist, which it would build."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from packaging.version import Version

from fi_compat.errors import InputError

# `python -m pip`, except that a pip.py in the working directory is not run in pip's place.
_RUN_PIP = (
    "import sys; sys.path[:] = filter(None, sys.path); "
    "import runpy; runpy.run_module('pip', run_name='__main__')"
)
# The user's settings say where to look and how to log in. These would change what is downloaded,
# or hide the log.
_OVERRIDES = {
    **dict.fromkeys(("PIP_CONSTRAINT", "PIP_REQUIREMENT"), os.devnull),
    **dict.fromkeys(("PIP_PRE", "PIP_REQUIRE_HASHES", "PIP_REQUIRE_VIRTUALENV", "PIP_QUIET"), "0"),
}
_OPTIONS = (
    *("--only-binary=:all:", "--no-deps", "--ignore-requires-python"),
    *("--disable-pip-version-check", "--no-color", "-vv"),
)
# Declines each prompt for a login. `--no-input` would also keep pip from asking a keyring.
_NO_ANSWERS = "\n" * 100


def download(
    project: str, version: Version | None, folder: Path, options: Sequence[str] = ()
) -> Path:
    """Put this version's wheel into an empty folder. None is the newest final release."""
    title = f"{project} {version}" if version else f"the latest {project}"
    print(f"Downloading {title}.", file=sys.stderr)
    requirement = f"{project}=={version}" if version else project
    arguments = "download", *_OPTIONS, *options, f"--dest={folder}", requirement
    done = subprocess.run(
        [sys.executable, "-c", _RUN_PIP, *arguments],
        env=os.environ | _OVERRIDES,
        input=_NO_ANSWERS,
        capture_output=True,
        text=True,
        errors="replace",
    )
    unanswered = _unanswered_indexes(done.stdout)
    # An index that did not answer may hold a later release than the others.
    if done.returncode == 0 and (version or not unanswered):
        return next(folder.glob("*.whl"))
    if unanswered:
        cause = f"{unanswered}. Check the network and `pip config list`"
    elif offered := re.search(r"\(from versions: (?:.*, )?(.+)\)", done.stderr):
        cause = _why_not_found(version, offered[1], done.stdout)
    else:
        cause = f"pip says: {_last_words(done.stderr or done.stdout)} Check `pip config list`"
    raise InputError(
        f"pip cannot download a wheel of {title}: {cause}. You can also name a file or a folder."
    )


def _unanswered_indexes(log: str) -> str:
    """pip passes over such an index in silence. Only the host is shown: a path may be a token."""
    causes = {}
    for host, reason in re.findall(r"Could not fetch URL \w+://(?:[^/ ]*@)?([^/ ]*)\S* (.*)", log):
        if status := re.search(r"\b([45]\d\d) (?:Client Error|Server Error|error resp)", reason):
            causes[f"{host} answers HTTP {status[1]}"] = status[1] != "404"
        elif "certificate" in reason.lower():
            causes[f"the certificate of {host} is not accepted"] = True
        else:
            causes[f"{host} cannot be reached"] = True
    return "; ".join(cause for cause, is_a_failure in causes.items() if is_a_failure)


def _why_not_found(version: Version | None, newest: str, log: str) -> str:
    if version and re.search(rf"No sources permitted.*-{re.escape(str(version))}\.(tar|zip)", log):
        return "it is published only as source, which pip would build. Download the sdist yourself"
    if version and (version.is_devrelease or version.local):
        return "no index has it. For a nightly or a fork, add its index to PIP_EXTRA_INDEX_URL"
    if newest == "none":
        return "no index has a wheel of any version. Check `pip config list`"
    return f"no index has it, and the newest is {newest}. Check the version"


def _last_words(output: str) -> str:
    """pip's error, without addresses and paths: they may hold a password or a token."""
    lines = output.strip().splitlines() or ["nothing"]
    errors = [line for line in lines if re.match(r"\s*ERROR: (?!Exception)", line)]
    # After a traceback the cause comes last. Otherwise later lines may quote a line of pip.conf.
    said = errors[0] if errors else lines[-1 if "Traceback" in output else 0]
    return re.sub(r"\S*[/@]\S*", "...", said).strip().removeprefix("ERROR: ").rstrip(".") + "."
