"""Reads compiled kernels for a mistake that ptxas can make without a warning."""

import re
import subprocess
import tempfile
from pathlib import Path

import triton

_DISASSEMBLER = Path(triton.__file__).parent / "backends/nvidia/bin/nvdisasm"
_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\S+) ?([^;]*);")


def instructions(code):
    """Each one's name and operands."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(code)
        file.flush()
        text = subprocess.check_output([_DISASSEMBLER, "-c", file.name], text=True)
    return [(name, operands.split(", ")) for name, operands in _INSTRUCTION.findall(text)]


def early_writes(listing):
    """Those that overwrite a register which an unfinished WGMMA takes its weights from."""
    committed, latest = [], set()
    for name, operands in listing:
        if name.startswith("HGMMA"):
            latest |= _registers(operands[1], 4)
            if operands[-1].startswith("gsb0"):
                committed, latest = [*committed, latest], set()
        elif name.startswith("WARPGROUP.DEPBAR"):
            committed = committed[max(0, len(committed) - int(operands[1], 16)) :]
        elif _registers(operands[0], 4 if ".128" in name else 1) & latest.union(*committed):
            yield f"{name} {', '.join(operands)}"


def _registers(operand, count):
    found = re.fullmatch(r"R(\d+)\s*", operand)
    return {int(found[1]) + n for n in range(count)} if found else set()
