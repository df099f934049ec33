"""Follows what `fi-compat choose` prints in a new virtual environment, then imports FlashInfer.

    python -m tests.scripts.installing pip 0.4.1 0.7.8
    python -m tests.scripts.installing uv 0.4.1 0.6.3 --engine vllm==0.35.0

The environment gets this one's release of PyTorch. An engine comes with only those of its
requirements that FlashInfer has a part in, since the others are many gigabytes.
"""

import argparse
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

SHARED = re.compile(r"flashinfer|apache-tvm-ffi|nvidia-(cudnn-frontend|cutlass-dsl)|setuptools")
REPLACED = {"flashinfer-python", "flashinfer-cubin", "flashinfer-jit-cache"}


class Environment:
    def __init__(self, folder):
        venv.create(folder, with_pip=True)
        self._site = [*map(str, folder.glob("lib/python*/site-packages"))]
        self._variables = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | {
            "PATH": os.pathsep.join([str(folder / "bin"), os.environ["PATH"]]),
            "VIRTUAL_ENV": str(folder),
            "FLASHINFER_WORKSPACE_BASE": str(folder),
            "PIP_NO_COMPILE": "0",  # pip reads its negative options the other way round.
        }

    def run(self, *command):
        print("$", *command, flush=True)
        done = subprocess.run(command, env=self._variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
        return done.stdout

    def packages(self):
        found = importlib.metadata.distributions(path=self._site)
        return {canonicalize_name(each.name): each for each in found}

    def versions(self):
        return {name: each.version for name, each in self.packages().items()}


def install_engine(environment, engine):
    """Return the requirements that came with it."""
    environment.run("pip", "install", "--no-deps", engine)
    listed = map(Requirement, environment.packages()[Requirement(engine).name].requires)
    shared = [
        each
        for each in listed
        if SHARED.match(each.name) and (not each.marker or each.marker.evaluate({"extra": ""}))
    ]
    (own,) = (each for each in shared if canonicalize_name(each.name) == "flashinfer-python")
    if others := [str(each) for each in shared if each is not own]:
        environment.run("pip", "install", *others)
    for line in printed_commands(next(iter(own.specifier)).version, "pip", None)[1:]:
        environment.run("sh", "-c", line)  # All but the first, which would remove its cubins.
    return shared


def printed_commands(version, tool, engine):
    choose = sys.executable, "-m", "fi_compat", "choose", version, "--model", "qwen3-30b-a3b"
    install = json.loads(subprocess.check_output([*choose, "--json"]))["install"]
    return install[tool]["beside_an_engine" if engine else "without_an_engine"]


def follow(environment, tool, version, engine, pins):
    before = environment.versions()
    for line in printed_commands(version, tool, engine):
        environment.run("sh", "-c", line)
    code = "import flashinfer.fused_moe; print(flashinfer.__version__)"
    assert environment.run("python", "-c", code).split()[-1] == version
    after = environment.versions()
    assert after["torch"] == before["torch"]
    if engine:
        changed = {name for name in before if after.get(name) != before[name]}
        assert changed <= {*REPLACED, "setuptools"}, changed
    for each in pins:
        name = canonicalize_name(each.name)
        assert name in REPLACED or each.specifier.contains(after[name], prereleases=True), each


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("tool", choices=("pip", "uv"))
    parser.add_argument("versions", nargs="+")
    parser.add_argument("--engine")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        environment = Environment(Path(folder))
        torch = importlib.metadata.version("torch").partition("+")[0]
        environment.run("pip", "install", f"torch=={torch}")
        pins = install_engine(environment, options.engine) if options.engine else []
        for version in options.versions:
            follow(environment, options.tool, version, options.engine, pins)


if __name__ == "__main__":
    main()
