"""What the planner knows about a GPU, read from this machine or looked up by name."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from packaging.version import Version

from fi_compat.errors import unknown_name

if TYPE_CHECKING:
    import torch

_CAPABILITIES = {
    "a100": (8, 0),
    "l4": (8, 9),
    "l40s": (8, 9),
    "rtx4090": (8, 9),
    "h20": (9, 0),
    "h100": (9, 0),
    "h200": (9, 0),
    "h800": (9, 0),
    "gh200": (9, 0),
    "b100": (10, 0),
    "b200": (10, 0),
    "gb200": (10, 0),
    "b300": (10, 3),
    "gb300": (10, 3),
    "rtx5090": (12, 0),
    "rtxpro6000": (12, 0),
}
# Every Triton from 3.4 on compiles for these. For any other, the installed one is tried.
_KNOWN_TO_TRITON = (8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    triton: bool = True
    """Triton 3.4 or later is installed and compiles for this GPU."""
    no_triton_because: str = (
        "Triton is not installed, or is older than 3.4; it comes with PyTorch 2.8 and later"
    )

    @property
    def architecture(self) -> str:
        return "sm_{}{}".format(*self.capability)


def named(name: str) -> Gpu | None:
    """Look up a product name or an architecture such as `sm_103`. `cpu` gives None."""
    key = re.sub(r"[\s_-]|nvidia", "", name.lower())
    if key == "cpu":
        return None
    if key in _CAPABILITIES:
        return Gpu(key.upper(), _CAPABILITIES[key])
    if match := re.fullmatch(r"sm(\d{1,2})(\d)[af]?", key):
        return Gpu(f"sm_{match[1]}{match[2]}", (int(match[1]), int(match[2])))
    raise unknown_name("GPU", name, [*_CAPABILITIES, "sm_100", "cpu"])


@functools.cache
def of_device(device: "torch.device") -> Gpu | None:
    """Describe the GPU behind a torch device, or return None for the CPU."""
    import torch

    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return Gpu(f"{device.type} device of another maker", (0, 0), triton=False)
    major, minor = torch.cuda.get_device_capability(device)
    return with_installed_triton(Gpu(torch.cuda.get_device_name(device), (major, minor)))


def with_installed_triton(gpu: Gpu) -> Gpu:
    if importlib.util.find_spec("triton") is None:
        return replace(gpu, triton=False)
    version = importlib.import_module("triton").__version__
    if Version(version).release < (3, 4):
        return replace(gpu, triton=False)
    if gpu.capability in _KNOWN_TO_TRITON or _triton_compiles_for(gpu.architecture):
        return gpu
    reason = f"Triton {version} cannot compile for {gpu.architecture}; upgrade it, with PyTorch"
    return replace(gpu, triton=False, no_triton_because=reason)


@functools.cache
def _triton_compiles_for(architecture: str) -> bool:
    command = sys.executable, "-m", "fi_compat.spec.triton_trial", architecture.removeprefix("sm_")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.run(command, env=environment, capture_output=True).returncode == 0


def current() -> Gpu | None:
    """Describe this process's current CUDA device, if it has one."""
    import torch

    if not torch.cuda.is_available():
        return None
    return of_device(torch.device("cuda", torch.cuda.current_device()))
