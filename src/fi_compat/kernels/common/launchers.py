"""Keeps threads from swapping the launchers of Triton's kernels.

Up to 3.6, Triton builds a C module for each list of arguments, and gives them all one name. When
Python loads such a file a second time, it refills the module that it last made under that name,
which another thread may be just about to read. That thread's kernel then gets the wrong launcher.
"""

import threading
from collections.abc import Callable
from types import ModuleType

from triton.runtime import build

_LOADER = "_load_module_from_path"
"""It is private, so a later Triton, which needs none of this, may lack it."""
_Loader = Callable[[str, str], ModuleType]
_loading = threading.Lock()


def _with_own_copies(load: _Loader) -> _Loader:
    def load_copy(name: str, path: str) -> ModuleType:
        copy = ModuleType(name)
        with _loading:
            vars(copy).update(vars(load(name, path)))
        return copy

    return load_copy


def keep_apart() -> None:
    """This covers the whole process, since an engine's own kernels load under that name too.

    Only the load takes turns. The C compiler, which takes the time, runs before it.
    """
    if hasattr(build, _LOADER):
        setattr(build, _LOADER, _with_own_copies(getattr(build, _LOADER)))
