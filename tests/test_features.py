import dataclasses
import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest

import fi_compat as fc
from fi_compat import versions
from fi_compat.probing import files
from fi_compat.probing.markers import MARKERS
from tests.rig.matrix import PINS
from tests.rig.releases import release
from tests.support.builds import copy_of, features_of, stamped


def behaviour(build):
    return build.parameters, build.enums, build.limits, build.markers


@pytest.mark.parametrize("version", [name for name, pin in PINS.items() if not pin.nightly])
def test_every_marker_has_an_answer_on_every_pinned_release(version):
    build = features_of(version)
    assert (build.status, build.version, build.kind) == ("ok", version, "release")
    assert set(build.markers) == {*MARKERS, "per-tensor-arity"}


@pytest.mark.parametrize(
    ("version", "softmax", "top_k"),
    [
        ("0.4.1", (128, 8), (128, 8)),
        ("0.5.0", (512, 10), (512, 10)),
        ("0.6.6", (512, 10), (512, 10)),
        ("0.6.7", (2048, 32), (2048, 32)),
        ("0.6.8", (2048, 32), (256, 8)),
    ],
)
def test_limits(version, softmax, top_k):
    limits = features_of(version).limits
    assert (limits["Renormalize"], limits["TopK"]) == ((softmax,), (top_k,))


def test_a_method_in_the_enum_is_not_taken_as_implemented():
    assert "Default" in features_of("0.6.7").enums["RoutingMethodType"]
    assert "Default" not in features_of("0.6.7").limits


@pytest.mark.parametrize(
    ("stamp", "version", "kind"),
    [
        ("0.5.0rc1", "0.5.0rc1", "candidate"),
        ("0.6.7.post3", "0.6.7.post3", "post"),
        ("0.4.1.dev20251027", "0.4.1.dev20251027", "nightly"),
        ("nightly-v0.4.1-20251027", "0.4.1.dev20251027", "nightly"),
        ("0.4.1+cu130.acme", "0.4.1+cu130.acme", "local"),
        ("0.0.0+unknown", "0.0.0+unknown", "local"),
        ("our fork", "our fork", "local"),
    ],
)
def test_the_version_names_a_build_and_the_source_describes_it(tmp_path, stamp, version, kind):
    build = fc.probe(copy_of("0.5.0", tmp_path, stamped(stamp)))
    assert (build.version, build.kind) == (version, kind)
    assert behaviour(build) == behaviour(features_of("0.5.0"))
    assert not versions.is_older(build)


def checkout(folder):
    copy_of("0.5.0", folder, lambda name, text: None if "meta" in name.lower() else text)
    for part in ("csrc", "include"):
        shutil.move(folder / "flashinfer" / "data" / part, folder)
    (folder / "version.txt").write_text("0.4.1\n")
    return folder


def test_a_checkout_is_a_nightly_only_at_a_nightly_tag(tmp_path):
    folder = checkout(tmp_path / "flashinfer")
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init", "-q"], ["commit", "-q", "--allow-empty", "-m", "empty"]):
        subprocess.run([*git, *command], check=True)
    build = fc.probe(folder)
    assert (build.version, build.kind, len(build.commit)) == ("0.4.1", "checkout", 40)
    assert behaviour(build) == behaviour(features_of("0.5.0"))

    subprocess.run([*git, "tag", "nightly-v0.4.1-20251027"], check=True)
    assert fc.probe(folder / "flashinfer").version == "0.4.1.dev20251027"


@pytest.mark.parametrize("format", ["zip", "gztar"])
def test_a_downloaded_tag(tmp_path, format):
    top = checkout(tmp_path / "flashinfer-nightly-v0.4.1-20251027").name
    archive = shutil.make_archive(tmp_path / "tag", format, tmp_path, top)
    build = fc.probe(archive)
    assert (build.version, build.kind) == ("0.4.1.dev20251027", "nightly")
    assert behaviour(build) == behaviour(features_of("0.5.0"))

    os.truncate(archive, os.path.getsize(archive) // 2)
    with pytest.raises(fc.FiCompatError, match="download it again"):
        fc.probe(archive)


def test_a_wheel_and_its_size_limit(tmp_path, monkeypatch):
    wheel = shutil.make_archive(tmp_path / "wheel", "zip", copy_of("0.6.3", tmp_path / "in"))
    assert dataclasses.replace(fc.probe(wheel), location=None) == dataclasses.replace(
        features_of("0.6.3"), location=None
    )
    monkeypatch.setattr(files, "MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(fc.FiCompatError, match="over the limit"):
        fc.probe(wheel)


def test_windows_line_ends_and_a_byte_order_mark(tmp_path):
    folder = copy_of("0.6.3", tmp_path, lambda name, text: "\ufeff" + text.replace("\n", "\r\n"))
    assert behaviour(fc.probe(folder)) == behaviour(features_of("0.6.3"))


def test_a_comment_is_no_evidence(tmp_path):
    folder = copy_of("0.6.7", tmp_path, lambda n, t: t + "// mDtypeBias" * n.endswith(".cu"))
    assert fc.probe(folder).markers["bias-read-as-bf16"]


def test_features_are_frozen_and_serialisable():
    build = features_of("0.7.8")
    assert fc.Features.from_dict(json.loads(json.dumps(build.to_dict()))) == build
    assert hash(pickle.loads(pickle.dumps(build))) == hash(build)
    with pytest.raises(TypeError):
        build.markers["zero-block-nan"] = True


def installed(folder, **environment):
    """Probe in a fresh process that has only `folder` on its path, besides fi_compat's needs."""
    script = (
        "import json, sys, fi_compat\n"
        "print(json.dumps(fi_compat.probe().to_dict()))\n"
        "assert not {'torch', 'flashinfer'} & set(sys.modules)"
    )
    environment = os.environ | {"PYTHONPATH": str(folder), "FLASHINFER_NVCC": "sh"} | environment
    return json.loads(subprocess.check_output([sys.executable, "-c", script], env=environment))


def test_missing_is_an_answer(tmp_path):
    if fc.probe().status != "missing":
        pytest.skip("FlashInfer is installed here")
    (tmp_path / "flashinfer").mkdir()
    assert installed(tmp_path)["status"] == "missing"


def test_broken_is_an_answer(tmp_path):
    build = installed(copy_of("0.6.3", tmp_path, lambda n, t: t + "(" * n.endswith("core.py")))
    assert build["status"] == "broken"
    assert "not valid Python" in build["problems"][0]


@pytest.mark.parametrize(
    ("package", "version", "status", "problem"),
    [
        ("flashinfer_cubin", "0.6.3", "ok", None),
        ("flashinfer_jit_cache", "0.6.3+cu130", "ok", None),
        ("flashinfer_cubin", "0.6.2", "broken", "pip install flashinfer-cubin==0.6.3"),
        ("flashinfer_jit_cache", "0.6.2+cu130", "broken", "pip uninstall flashinfer-jit-cache"),
        ("apache_tvm_ffi", "0.1.8", "ok", "pip install 'apache-tvm-ffi"),
    ],
)
def test_packages_beside_the_build(tmp_path, package, version, status, problem):
    info = copy_of("0.6.3", tmp_path) / f"{package}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text(f"Name: {package}\nVersion: {version}\n")
    build = installed(tmp_path)
    assert build["status"] == status
    assert [problem in text for text in build["problems"]] == [True] * bool(problem)


def test_problems_in_the_environment(tmp_path):
    build = installed(
        copy_of("0.6.3", tmp_path),
        FLASHINFER_DISABLE_VERSION_CHECK="1",
        FLASHINFER_NVCC="no-such-nvcc",
        CUDA_HOME=str(tmp_path),
        FLASHINFER_WORKSPACE_BASE=str(tmp_path / "flashinfer" / "__init__.py"),
    )
    commands = "unset FLASHINFER_DISABLE", "set CUDA_HOME", "Set FLASHINFER_WORKSPACE_BASE"
    assert all(map(str.__contains__, build["problems"], commands))
    assert len(build["problems"]) == 3


@pytest.mark.parametrize("empty", ["csrc", "include/flashinfer/trtllm"])
def test_an_empty_folder_that_an_import_left_in_a_checkout_changes_nothing(tmp_path, empty):
    package = release("0.4.1") / "flashinfer"
    shutil.copytree(package, tmp_path / "flashinfer", ignore=shutil.ignore_patterns("data"))
    for part in ("csrc", "include"):
        (tmp_path / part).symlink_to(package / "data" / part)
    (tmp_path / "flashinfer/data" / empty).mkdir(parents=True)
    assert behaviour(fc.probe(tmp_path)) == behaviour(features_of("0.4.1"))
