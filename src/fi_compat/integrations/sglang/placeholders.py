"""Gets SGLang past its imports of what the build lacks, and most models never call."""

import functools
import importlib
import sys
from types import ModuleType
from typing import NoReturn

from fi_compat.engines import sglang as table
from fi_compat.engines.judging import Finding
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.common import hooks
from fi_compat.integrations.common.steering import Steering


def install(steering: Steering) -> None:
    steering.hide_if_unimportable("flashinfer.comm")
    hooks.after_import("flashinfer", functools.partial(_fill_in, steering))


def _fill_in(steering: Steering, flashinfer: ModuleType) -> None:
    for finding in filter(None, map(steering.misfit, table.IMPORTS)):
        for mismatch in finding.mismatches:
            module, _, name = mismatch.use.name.rpartition(".")
            vars(_module(module)).setdefault(name, _placeholder(name, finding))


def _module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        return sys.modules.setdefault(name, ModuleType(name))


def _placeholder(name: str, finding: Finding) -> type:
    """A class, since SGLang also derives from one of these names."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        wanted = f"FlashInfer {finding.works_on}" if finding.works_on else "another FlashInfer"
        raise UnsupportedError(f"SGLang calls {name}, but {finding.reason}. Install {wanted}.")

    return type(name, (), {"__new__": refuse})
