"""`check` in images that lack something. Each is a folder of links to real packages."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from fi_compat.probing import files, identity, imports, pytorch
from tests.rig.matrix import ROOT
from tests.rig.releases import release

SITE = Path(sysconfig.get_path("purelib"))
TRITON, TRTLLM = "--gpu h100 --require triton", "--gpu b200 --require trtllm"


class Image:
    """Sound at first. Its torch cannot be imported, so a command that tries to fails."""

    def __init__(self, folder, version):
        self.site, self.bin, self.folder = folder / "site", folder / "bin", folder
        (self.site / "torch").mkdir(parents=True)
        self.bin.mkdir()
        for each in (*release(version).iterdir(), *SITE.iterdir()):
            if not (each.name.startswith("torch") or (self.site / each.name).exists()):
                (self.site / each.name).symlink_to(each)
        (self.site / "torch/__init__.py").write_text("raise ImportError('libcudart is missing')")
        self.torch("2.9.0", "13.0")
        self.nvcc("13.0")
        for program in ("ninja", "c++", "gcc"):
            (self.bin / program).touch(0o755)
        artifact = identity.artifact_path(files.load(release(version)))
        (header := folder / "mirror" / artifact / "include").mkdir(parents=True)
        (header / "flashinferMetaInfo.h").touch()
        self.variables = {
            "HOME": str(folder),
            "PATH": str(self.bin),
            "PYTHONPATH": os.pathsep.join(map(str, (ROOT / "src", self.site))),
            "FLASHINFER_CUBINS_REPOSITORY": str(folder / "mirror"),
        }

    def torch(self, version, cuda):
        text = (SITE / "torch/version.py").read_text()
        text = re.sub(r"(?m)^(__version__ = ).*", rf"\1{version!r}", text)
        text = re.sub(r"(?m)^(cuda\b.*= ).*", rf"\1{cuda!r}", text)
        (self.site / "torch/version.py").write_text(text)

    def nvcc(self, version):
        (self.bin / "nvcc").write_text(f"#!/bin/sh\necho 'Cuda tools, release {version}, V1'\n")
        (self.bin / "nvcc").chmod(0o755)

    def remove(self, *patterns):
        for path in [path for pattern in patterns for path in self.folder.glob(pattern)]:
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()

    def package(self, name, version, source=None):
        self.remove(f"site/{name}", f"site/{name}-*")
        (info := self.site / f"{name}-{version}.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
        if source:
            (self.site / f"{name}.py").write_text(source)

    def set(self, **variables):
        self.variables |= variables

    def run(self, command, flags):
        words = sys.executable, "-S", "-m", "fi_compat", command, "--model", "qwen3-30b-a3b"
        own = {name: os.environ[name] for name in os.environ.keys() & {"LD_LIBRARY_PATH"}}
        done = subprocess.run(
            [*words, *flags.split()], env=own | self.variables, capture_output=True, text=True
        )
        assert "Traceback" not in done.stderr
        return done


@pytest.fixture
def image(tmp_path):
    return Image(tmp_path, "0.6.3")


@pytest.mark.parametrize(
    ("flags", "change"),
    [
        (TRITON, lambda i: None),
        (TRTLLM, lambda i: None),
        (TRITON, lambda i: i.remove("site/flashinfer*")),
        (TRITON, lambda i: (i.nvcc("12.4"), i.torch("2.8.0", "12.6"), i.remove("bin/ninja"))),
        (TRTLLM, lambda i: (i.nvcc("12.8"), i.remove("site/triton*"))),
        (TRTLLM, lambda i: (i.remove("bin/*"), i.package("flashinfer_jit_cache", "0.6.3+cu128"))),
        (TRTLLM, lambda i: i.set(FLASHINFER_CUDA_ARCH_LIST="9.0a 10.0f")),
        (f"{TRTLLM} --through prepare", lambda i: i.set(FI_COMPAT_BACKEND="triton")),
    ],
)
def test_an_image_that_has_what_its_backend_needs_passes_in_silence(image, flags, change):
    change(image)
    done = image.run("check", flags)
    assert (done.returncode, done.stderr) == (0, "")


B300 = "--gpu b300 --require trtllm"
OLD_TRITON = "triton", "3.3.1", "__version__ = '3.3.1'"
LACKS = [
    (TRITON, lambda i: i.remove("site/torch"), "PyTorch is not installed"),
    ("--require triton", lambda i: i.remove("site/torch"), "PyTorch is not installed"),
    (TRITON, lambda i: i.torch("2.6.0", "12.6"), "2.6.0 is older than 2.7"),
    (TRITON, lambda i: i.torch("2.9.0+cpu", None), "built without CUDA"),
    (TRTLLM, lambda i: i.torch("2.9.0+cu126", "12.6"), "has no code for sm_100"),
    (TRITON, lambda i: i.remove("site/triton*"), "Triton is not installed"),
    (TRITON, lambda i: i.package(*OLD_TRITON), "is older than 3.4"),
    (TRITON, lambda i: i.package("triton", "3.5.0", "import gone"), "Triton cannot be imported"),
    (TRITON, lambda i: i.remove("bin/gcc"), "Triton needs a C compiler"),
    (TRITON, lambda i: i.set(CC="gcc-99"), "CC is 'gcc-99'"),
    (TRITON, lambda i: i.set(TRITON_CACHE_DIR=f"{i.bin}/gcc/cache"), "cannot be written"),
    (TRTLLM, lambda i: i.remove("site/flashinfer*"), "FlashInfer is not installed"),
    (TRTLLM, lambda i: i.nvcc("12.6"), "CUDA 12.6, which cannot compile for sm_100"),
    (B300, lambda i: (i.nvcc("12.8"), i.remove("site/triton*")), "of release 12.9 or later"),
    (TRTLLM, lambda i: i.nvcc("?"), "does not give its version"),
    (TRTLLM, lambda i: i.remove("bin/ninja"), "no ninja on the PATH"),
    (TRTLLM, lambda i: i.remove("bin/c++"), "no c++ to compile"),
    (TRTLLM, lambda i: i.set(FLASHINFER_CUDA_ARCH_LIST="9.0a"), "leaves out sm_100"),
    (TRTLLM, lambda i: i.set(FLASHINFER_CUDA_ARCH_LIST="9.0;10.0"), "cannot be imported"),
    (TRTLLM, lambda i: i.remove("site/pynvml*"), "`pip install nvidia-ml-py`"),
    (TRTLLM, lambda i: i.set(FI_COMPAT_BACKEND="triton"), "with FI_COMPAT_BACKEND=triton"),
    ("--gpu h100", lambda i: i.set(FI_COMPAT_BACKEND="trtllm"), "H100 is sm_90"),
    (TRITON, lambda i: i.set(FI_COMPAT_ROUTING="natve"), "Did you mean 'native'?"),
    (
        B300,
        lambda i: (i.package("flashinfer_jit_cache", "0.6.3+cu128"), i.remove("site/triton*")),
        "has no code for sm_103",
    ),
]


@pytest.mark.parametrize(("flags", "change", "finding"), LACKS, ids=[each[2] for each in LACKS])
def test_each_lack_is_a_finding(image, flags, change, finding):
    change(image)
    done = image.run("check", flags)
    assert done.returncode == 1
    assert finding in done.stderr


def test_a_torch_that_cannot_be_imported_is_one_line(image):
    done = image.run("check", "")
    assert (done.returncode, "libcudart is missing" in done.stderr) == (2, True)


def test_modules_for_another_gpu_do_not_spare_the_compiler(tmp_path):
    image = Image(tmp_path, "0.7.8")
    image.nvcc("12.4")
    for name in ("flashinfer_jit_cache", "flashinfer_jit_cache_sm90a"):
        image.package(name, "0.7.8+cu130")
    assert "`flashinfer download-kernels`" in image.run("check", TRTLLM).stderr
    image.package("flashinfer_jit_cache_sm100a", "0.7.8+cu130")
    assert image.run("check", TRTLLM).returncode == 0


def test_the_report_shows_the_backend_that_the_load_would_fall_back_to(image):
    image.nvcc("12.4")
    done = image.run("report", "--gpu b200 --json")
    (model,) = json.loads(done.stdout)["models"]
    assert (done.returncode, model["backend"], model["drop_in"]["backend"]) == (1, *["triton"] * 2)


def test_another_build_is_judged_without_this_machine(image):
    image.remove("site/torch", "site/triton*", "bin/*")
    for flags in (TRITON, TRTLLM):
        assert image.run("check", f"{flags} --flashinfer {release('0.7.8')}").returncode == 0


def test_another_environment_is_judged_by_its_own_packages(image, cli):
    flags = "check", "--model", "kimi-k2", "--flashinfer", image.site, *TRITON.split()
    image.package("torch", "2.9.0+cu128")
    assert cli(*flags)[0] == 0
    image.package("torch", "2.9.0+cpu")
    image.remove("site/triton*")
    status, _, err = cli(*flags)
    assert (status, "without CUDA" in err, "Triton is not installed" in err) == (1, True, True)


def test_a_cpu_torch_passes_with_a_remark_only_under_a_build_on_the_python_path(image):
    image.torch("2.9.0+cpu", None)
    image.set(PYTHONPATH=os.pathsep.join([str(release("0.6.3")), image.variables["PYTHONPATH"]]))
    done = image.run("check", TRTLLM)
    assert (done.returncode, "built without CUDA" in done.stderr) == (0, True)


ONLY_THESE = """
import builtins, json, sys
allowed, seen, real = set(sys.argv[1:]), set(), builtins.__import__

def guarded(name, globals=None, locals=None, fromlist=(), level=0):
    top, asker = name.partition(".")[0], (globals or {}).get("__name__", "")
    is_foreign = not level and top not in {"flashinfer", *sys.stdlib_module_names}
    if is_foreign and asker.partition(".")[0] == "flashinfer":
        if top not in allowed:
            raise ModuleNotFoundError(name, name=name)
        seen.add(top)
    return real(name, globals, locals, fromlist, level)

builtins.__import__ = guarded
import flashinfer.fused_moe
print(json.dumps(sorted(seen)))
"""


@pytest.mark.parametrize("version", ["0.4.1", "0.6.3", "0.7.8"])
def test_a_build_really_imports_the_modules_that_we_name_and_needs_no_others(version, tmp_path):
    needed = sorted(imports.needed(release(version)) - sys.stdlib_module_names)
    variables = {"PYTHONPATH": str(release(version)), "FLASHINFER_WORKSPACE_BASE": str(tmp_path)}
    command = sys.executable, "-c", ONLY_THESE, *needed
    said = subprocess.check_output(command, env=os.environ | variables, text=True)
    assert json.loads(said.splitlines()[-1]) == needed


def test_the_oldest_torch_is_the_one_that_the_package_asks_for():
    wanted = Requirement(re.search(r'"(torch>.*?)"', (ROOT / "pyproject.toml").read_text())[1])
    assert str(wanted.specifier) == ">={}.{}".format(*pytorch.OLDEST)
