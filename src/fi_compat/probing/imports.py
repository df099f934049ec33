"""Finds the packages without which `import flashinfer.fused_moe` fails, by reading its imports.

A build's metadata would not do: it lists packages that MoE never loads, and leaves out some that
come with PyTorch.
"""

import importlib.util
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from packaging.specifiers import SpecifierSet

from fi_compat.probing import commands, packages

_PACKAGES = {
    "tvm_ffi": packages.TVM_FFI,
    "pynvml": "nvidia-ml-py",
    "typing_extensions": "typing-extensions",
    **{name: name for name in ("einops", "filelock", "jinja2", "numpy", "requests", "tqdm")},
}
# Parsing hundreds of files takes seconds. An import that is not indented is made unconditionally.
_TEXT = re.compile(r'""".*?"""|\'\'\'.*?\'\'\'|#[^\n]*', re.DOTALL)
_IMPORT = re.compile(r"(?m)^(?:from +(\.*)([\w.]*) +import +(\([^)]*|.*)|import +(.*))")
_NAME = re.compile(r"([\w.]+)(?:\s+as\s+\w+)?")


def problems(location: Path) -> Iterator[str]:
    """`location` holds the `flashinfer` package. PyTorch is left to its own check."""
    for module in sorted(needed(location) - {"torch"}):
        if module not in sys.modules and importlib.util.find_spec(module) is None:
            way_out = "Install it, or take another FlashInfer."
            if module in _PACKAGES:
                way_out = commands.way_to(_PACKAGES[module], SpecifierSet(), sys.path)
            yield f"FlashInfer cannot be imported without {module}, which is missing. {way_out}"


def needed(location: Path) -> set[str]:
    """The top-level modules, beside its own, that the build imports unconditionally."""
    seen: set[str] = set()
    waiting = ["flashinfer.fused_moe"]
    while waiting:
        module = waiting.pop()
        if module in seen:
            continue
        seen.add(module)
        parent = module.rpartition(".")[0]
        waiting += [parent] * bool(parent)
        if module.partition(".")[0] == "flashinfer":
            stem = location.joinpath(*module.split("."))
            for path, package in ((stem / "__init__.py", module), (Path(f"{stem}.py"), parent)):
                if path.is_file():
                    waiting += _imported_by(path, package)
                    break
    return {module for module in seen if "." not in module} - {"flashinfer"}


def _imported_by(path: Path, package: str) -> Iterator[str]:
    """What follows `from module import` is given too, since it may be a submodule."""
    code = _TEXT.sub("", path.read_text("utf-8", errors="replace"))
    for dots, module, names, plain in _IMPORT.findall(code):
        yield from _NAME.findall(plain)
        above = package.rsplit(".", len(dots) - 1)[0] if dots else ""
        if source := ".".join(filter(None, (above, module))):
            yield source
            yield from (f"{source}.{name}" for name in _NAME.findall(names))
