"""What the planner knows about a GPU, read from this machine or looked up by name."""

import functools
import importlib.util
import re
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    triton: bool = True
    """Triton 3.4 or later is installed and can target this GPU's platform."""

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
    return Gpu(torch.cuda.get_device_name(device), (major, minor), _has_triton())


def _has_triton() -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    return Version(importlib.import_module("triton").__version__).release >= (3, 4)


def current() -> Gpu | None:
    """Describe this process's current CUDA device, if it has one."""
    import torch

    if not torch.cuda.is_available():
        return None
    return of_device(torch.device("cuda", torch.cuda.current_device()))
