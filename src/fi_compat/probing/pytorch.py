"""Finds whether the installed PyTorch can run on a GPU, without importing it."""

import importlib.util
import re
from pathlib import Path
from typing import NamedTuple

from fi_compat.probing.identity import parse_version

OLDEST = 2, 7
# The first CUDA release with code that runs on each family of GPUs, by its major capability.
_FIRST_CUDA = {10: (12, 8), 11: (13, 0), 12: (12, 8)}


class Torch(NamedTuple):
    version: str
    has_cuda: bool
    cuda: tuple[int, int] | None = None
    """The CUDA release that it was built with, where that is known."""


def installed() -> Torch | None:
    found = importlib.util.find_spec("torch")
    if found is None or found.origin is None:
        return None
    try:
        text = Path(found.origin).with_name("version.py").read_text()
    except OSError:  # PyTorch cannot be imported without it.
        return None
    version = re.search(r"""(?m)^__version__ *= *["'](.+?)["']""", text)
    cuda = re.search(r"""(?m)^cuda\b.*= *["'](\d+)\.(\d+)""", text)
    release = (int(cuda[1]), int(cuda[2])) if cuda else None
    return Torch(version[1] if version else "of unknown version", bool(cuda), release)


def of_version(version: str) -> Torch:
    """What a version such as 2.9.0+cu126 tells. A build without a tag is for CUDA."""
    cuda = re.search(r"\+cu(\d+)(\d)\b", version)
    has_cuda = not re.search(r"\+(cpu|rocm|xpu)", version)
    return Torch(version, has_cuda, (int(cuda[1]), int(cuda[2])) if cuda else None)


def problem(torch: Torch | None, capability: tuple[int, int] | None) -> str | None:
    """Why nothing can run on a GPU of this capability, or with None on a CPU."""
    oldest = "{}.{}".format(*OLDEST)
    if torch is None:
        return f"PyTorch is not installed. Install {oldest} or later."
    if (version := parse_version(torch.version)) and version.release < OLDEST:
        return f"PyTorch {torch.version} is older than {oldest}. Upgrade it."
    if capability is None:
        return None
    if not torch.has_cuda:
        return f"PyTorch {torch.version} is built without CUDA. Install a build for CUDA."
    first = _FIRST_CUDA.get(capability[0])
    if first and torch.cuda and torch.cuda < first:
        return (
            "PyTorch {} is built for CUDA {}.{}, and has no code for sm_{}{}. "
            "Install a build for CUDA {}.{} or later."
        ).format(torch.version, *torch.cuda, *capability, *first)
    return None
