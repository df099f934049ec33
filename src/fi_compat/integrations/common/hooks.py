"""Runs the plug-in's steps as modules are imported, and sees that no failure goes unnoticed."""

import contextlib
import importlib.util
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import wrapt

from fi_compat.errors import FiCompatError, UnsupportedError, log_once

_log = logging.getLogger(__name__)


def warn(message: str) -> None:
    log_once(_log, message, logging.WARNING)


def stop(message: str) -> NoReturn:
    """Engines catch an Exception, and would go on to serve."""
    _log.critical(message)
    raise SystemExit(message)


@contextlib.contextmanager
def stopping_on_failure() -> Iterator[None]:
    """Engines catch an Exception, and would go on to serve with no workaround."""
    try:
        yield
    except Exception as error:
        message = (
            f"The fi_compat plug-in cannot be applied. {type(error).__name__}: {error} "
            "Unset FI_COMPAT_PLUGIN to start without it."
        )
        _log.critical(message, exc_info=not isinstance(error, FiCompatError))
        raise SystemExit(message) from error


def after_import(name: str, step: Callable[[ModuleType], object]) -> None:
    wrapt.register_post_import_hook(stopping_on_failure()(step), name)


def folder_of(package: str) -> Path:
    found = importlib.util.find_spec(package)
    if found is None or found.origin is None:
        raise UnsupportedError(f"{package} cannot be found on sys.path.")
    return Path(found.origin).parent


def text_of(source: Path) -> str:
    """A file that this release of the engine does not have asks nothing of FlashInfer."""
    return source.read_text(encoding="utf-8") if source.exists() else ""
