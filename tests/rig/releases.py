"""Downloads published packages with pip and unpacks them into the rig's cache."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from tests.rig.matrix import NIGHTLY_INDEX

CACHE = Path(
    os.environ.get("FI_COMPAT_RIG_CACHE") or Path.home() / ".cache" / "fi_compat" / "rig"
).resolve()


class Unavailable(Exception):
    """Something optional is missing on this machine. Tests skip with this message."""


def cached(name, fill):
    """Return CACHE/name, made by `fill(folder)` on first use. A failed fill leaves nothing."""
    folder = CACHE / name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"), tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            if not folder.exists():
                staged = Path(scratch) / "staged"
                staged.mkdir()
                fill(staged)
                staged.rename(folder)
    return folder


@contextlib.contextmanager
def downloaded(requirement, *options):
    """Yield the one file that pip finds for `requirement`, and delete it afterwards."""
    with tempfile.TemporaryDirectory() as folder:
        # Without isolation, because 0.4.1's sdist asks for a build dependency that is withdrawn.
        command = ["download", "--no-deps", "--no-build-isolation", "-d", folder, *options]
        done = subprocess.run(
            [sys.executable, "-m", "pip", *command, requirement], capture_output=True, text=True
        )
        if done.returncode:
            raise OSError(f"pip could not download {requirement}:\n{done.stderr[-2000:]}")
        yield next(Path(folder).iterdir())


def newest_version(package):
    options = "--dry-run", "--ignore-installed", "--no-deps", "--only-binary=:all:", "--quiet"
    command = sys.executable, "-m", "pip", "install", *options, "--report", "-", package
    return json.loads(subprocess.check_output(command))["install"][0]["metadata"]["version"]


def wheel_folder(requirement, marker):
    """Return a folder of those files of a wheel whose path has `marker`, cut after the marker."""

    def fill(folder):
        with downloaded(requirement) as path, zipfile.ZipFile(path) as wheel:
            for name in wheel.namelist():
                if (found := marker.search(name)) and not name.endswith("/"):
                    target = folder / name[found.end() :]
                    target.parent.mkdir(parents=True, exist_ok=True)
                    target.write_bytes(wheel.read(name))

    return cached(f"headers/{requirement.replace('==', '-')}", fill)


def release(version):
    """Return a folder to put on sys.path that holds this build as an installation would."""
    fill = _fill_nightly if ".dev" in version else _fill_release
    return cached(f"builds/{version}", lambda folder: fill(version, folder))


def _fill_release(version, folder, *options):
    with downloaded(f"flashinfer-python=={version}", *options) as path:
        _unpack(path, folder)


def _fill_nightly(version, folder):
    if named := os.environ.get("FI_COMPAT_NIGHTLIES"):
        for path in sorted(Path(named).glob(f"flashinfer_python-{version}[-.]*")):
            return _unpack(path, folder)
    try:
        patience = ("--retries", "0", "--timeout", "15")
        return _fill_release(version, folder, "--index-url", NIGHTLY_INDEX, *patience)
    except OSError as error:
        raise Unavailable(
            f"nightly {version} is neither at {NIGHTLY_INDEX} nor in the folder "
            "that FI_COMPAT_NIGHTLIES names"
        ) from error


def _unpack(path, folder):
    if path.suffix == ".whl":
        with zipfile.ZipFile(path) as wheel:
            wheel.extractall(folder)
        return
    with tempfile.TemporaryDirectory(dir=folder) as scratch, tarfile.open(path) as sdist:
        sdist.extractall(scratch, filter="data")
        (top,) = Path(scratch).iterdir()
        shutil.move(top / "flashinfer", folder)
        data = folder / "flashinfer" / "data"
        shutil.rmtree(data, ignore_errors=True)
        data.mkdir()
        for part in ("csrc", "include", "3rdparty/cutlass", "3rdparty/spdlog"):
            if (top / part).exists():
                shutil.move(top / part, data)
