"""Loads the plug-in in each process that SGLang spawns, before that imports FlashInfer.

SGLang loads its plug-ins inside the function that a child runs. To find that function, Python has
by then imported the scheduler's module, and with it names that an older FlashInfer lacks.
"""

import importlib
import multiprocessing
from collections.abc import Callable


class _Loader:
    def __reduce__(self) -> tuple[Callable[[], "_Loader"], tuple[()]]:
        return _load, ()


def _load() -> _Loader:
    importlib.import_module("fi_compat.integrations.plugin").sglang()
    return _Loader()  # For this process's own children.


def install() -> None:
    """A process inherits this dictionary, and unpickles it before the function that it runs."""
    vars(multiprocessing.current_process())["_config"]["fi_compat"] = _Loader()
