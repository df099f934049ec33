"""`check` on an image that may lack FlashInfer's headers and cubins. The server is our own."""

import functools
import http.server
import json
import os
import subprocess
import sys
import threading

import pytest

from fi_compat.probing import files, identity
from tests.rig.releases import release

VERSION = "0.7.8"
HEADER = "include/flashinferMetaInfo.h"
CHECK = "check", "--gpu", "b200", "--model", "qwen3-30b-a3b", "--require", "trtllm"


@pytest.fixture
def image(tmp_path, monkeypatch):
    """Run Python where this build is the installed one, with a compiler and an empty cache."""
    (tmp_path / "nvcc").write_text("#!/bin/sh\necho 'Cuda compilation tools, release 13.0, V13'\n")
    (tmp_path / "nvcc").chmod(0o755)
    for name in ("FLASHINFER_NO_DOWNLOAD", "FLASHINFER_CUBIN_DIR"):
        monkeypatch.delenv(name, raising=False)

    def run(*arguments, **variables):
        variables |= {
            "PYTHONPATH": os.pathsep.join(map(str, [tmp_path, release(VERSION), *sys.path])),
            "FLASHINFER_WORKSPACE_BASE": str(tmp_path),
            "FLASHINFER_NVCC": str(tmp_path / "nvcc"),
            "no_proxy": "127.0.0.1",
        }
        command = sys.executable, "-m", "fi_compat", *arguments
        return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)

    return run


def fill(folder, *names):
    folder /= identity.artifact_path(files.load(release(VERSION)))
    (folder / "include").mkdir(parents=True)
    (folder / "checksums.txt").write_text(f"00 {HEADER}\n11 a.cubin\n22 b.cubin\n")
    for name in names:
        (folder / name).touch()


@pytest.fixture
def server(tmp_path):
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield {"FLASHINFER_CUBINS_REPOSITORY": f"http://127.0.0.1:{running.server_port}"}
        running.shutdown()


def test_an_image_that_can_fetch_passes_until_it_is_called_offline(image, server, tmp_path):
    fill(tmp_path / "served", HEADER)
    assert image(*CHECK, **server).returncode == 0
    for done in (
        image(*CHECK, "--offline", **server),
        image(*CHECK, FLASHINFER_NO_DOWNLOAD="1", **server),
    ):
        assert done.returncode == 1
        assert f"pip install flashinfer-cubin=={VERSION}" in done.stderr


def test_a_server_that_lacks_the_files_fails_the_image(image, server):
    done = image(*CHECK, **server)
    assert (done.returncode, "answers 404" in done.stderr) == (1, True)


@pytest.mark.parametrize(("cubins", "status"), [(["a.cubin", "b.cubin"], 0), (["a.cubin"], 1)])
def test_an_offline_image_needs_every_cubin(image, tmp_path, cubins, status):
    fill(tmp_path / ".cache/flashinfer/cubins", HEADER, *cubins)
    assert image(*CHECK, "--offline").returncode == status


def test_the_cubin_package_serves_and_the_report_gives_its_version(image, tmp_path):
    (info := tmp_path / f"flashinfer_cubin-{VERSION}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: flashinfer-cubin\nVersion: {VERSION}\n")
    fill(tmp_path / "flashinfer_cubin/cubins", HEADER, "a.cubin", "b.cubin")
    assert image(*CHECK, "--offline").returncode == 0
    report = json.loads(image("report", "--gpu", "b200", "--json").stdout)
    companions = report["flashinfer"]["companions"]
    assert companions["flashinfer-cubin"] == VERSION
    assert {"torch", "apache-tvm-ffi"} < companions.keys()


def test_an_image_for_another_gpu_needs_no_cubins(image):
    assert image("check", "--gpu", "h100", "--model", "kimi-k2", "--offline").returncode == 0
