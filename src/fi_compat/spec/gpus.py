"""What the planner knows about a GPU, read from this machine or looked up by name."""

import functools
import importlib.util
import os
import re
import subprocess
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from fi_compat.errors import InputError, UnsupportedError, unknown_name

if TYPE_CHECKING:
    import torch

# Patterns for a product's name, as nvidia-smi prints it or run together.
_PRODUCTS = {
    (7, 0): "v100s?",
    (7, 5): "t4|rtx ?20[6-8]0",
    (8, 0): "a100|a800|a30",
    (8, 6): r"a2|a10g?|a16|a40|rtx ?30[5-9]0|rtx ?a\d{3,4}",
    (8, 9): r"l2|l4|l20|l40s?|rtx ?40[5-9]0d?|rtx ?\d{3,4}( sff)? ?ada",
    (9, 0): "h20|h100|h200|h800|gh200",
    (10, 0): "b100|b200|gb200",
    (10, 3): "b300|gb300",
    (11, 0): "thor",
    (12, 0): r"rtx ?50[5-9]0d?|rtx ?pro ?\d{3,4}d?",
    (12, 1): "gb10|dgx ?spark",
}
_EXAMPLES = (
    *("a100", "l4", "l40s", "rtx4090", "h20", "h100", "h200", "h800", "gh200", "b100", "b200"),
    *("gb200", "b300", "gb300", "rtx5090", "rtxpro6000", "gb10", "sm_100", "cpu"),
)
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
    """Look up a product's name or an architecture such as `sm_103`. `cpu` gives None."""
    words = " ".join(re.sub(r"[_-]|nvidia", " ", name.lower()).split())
    key = words.replace(" ", "")
    if key == "cpu":
        return None
    if match := re.fullmatch(r"sm(\d{1,2})(\d)[af]?", key):
        return Gpu(f"sm_{match[1]}{match[2]}", (int(match[1]), int(match[2])))
    found = {
        capability: match[0].replace(" ", "").upper()
        for capability, pattern in _PRODUCTS.items()
        if (match := re.fullmatch(pattern, key) or re.search(rf"\b({pattern})\b", words))
    }
    if len(found) > 1:
        raise InputError(f"The GPU name holds {' and '.join(found.values())}; name one of them.")
    for capability, product in found.items():
        return Gpu(product, capability)
    raise unknown_name("GPU", name, _EXAMPLES)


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


def with_triton_version(gpu: Gpu, version: str | None) -> Gpu:
    is_recent = version is not None and [*map(int, re.findall(r"\d{1,9}", version))] >= [3, 4]
    return gpu if is_recent else replace(gpu, triton=False)


def with_installed_triton(gpu: Gpu) -> Gpu:
    if importlib.util.find_spec("triton") is None:
        return replace(gpu, triton=False)
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:  # noqa: BLE001 (a damaged package raises all kinds)
        reason = f"Triton cannot be imported ({type(error).__name__}: {error}); reinstall it"
        return replace(gpu, triton=False, no_triton_because=reason)
    gpu = with_triton_version(gpu, version)
    if (
        not gpu.triton
        or gpu.capability in _KNOWN_TO_TRITON
        or _triton_compiles_for(gpu.architecture)
    ):
        return gpu
    reason = f"Triton {version} cannot compile for {gpu.architecture}; upgrade it, with PyTorch"
    return replace(gpu, triton=False, no_triton_because=reason)


@functools.cache
def _triton_compiles_for(architecture: str) -> bool:
    command = sys.executable, "-m", "fi_compat.spec.triton_trial", architecture.removeprefix("sm_")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    # The answer is kept, so a trial that was killed or met a full disk gets a second chance.
    trials = (subprocess.run(command, env=environment, capture_output=True) for _ in range(2))
    return any(each.returncode == 0 for each in trials)


def current() -> Gpu | None:
    """Describe this process's current CUDA device, if it has one."""
    if importlib.util.find_spec("torch") is None:
        return None
    try:
        import torch
    except (ImportError, OSError) as error:
        raise UnsupportedError(f"PyTorch cannot be imported ({error}). Reinstall it.") from error

    if not torch.cuda.is_available():
        return None
    return of_device(torch.device("cuda", torch.cuda.current_device()))
