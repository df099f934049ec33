"""The errors and warnings that fi_compat raises on purpose."""

import difflib
import logging
import numbers
import warnings
from collections.abc import Iterable

_LARGEST_FP32 = (2 - 2**-23) * 2.0**127


class FiCompatError(Exception):
    """Base of every deliberate error. Each is also a ValueError or a RuntimeError."""


class InputError(FiCompatError, ValueError):
    """An argument or a file is not what was expected."""


class UnsupportedModelError(InputError):
    """A config is well formed, and describes experts that we cannot run."""

    def __init__(self, reason: str, way_out_in_python: str = "") -> None:
        super().__init__(f"{reason} {way_out_in_python}".rstrip())
        self.reason = reason


class UnsupportedError(FiCompatError, RuntimeError):
    """The request is well formed, but nothing here can run it correctly."""


class StateDictError(InputError, RuntimeError):
    """From `load_state_dict`, whose callers catch PyTorch's RuntimeError."""


class WrongIfDirect(FiCompatError):
    """Marks a refusal of what FlashInfer would accept and get wrong. Such a call is never made."""


class MisreadInputError(InputError, WrongIfDirect):
    pass


class KnownDefectError(UnsupportedError, WrongIfDirect):
    pass


class FiCompatWarning(UserWarning):
    """A fallback was taken, or the build has a defect that cannot be worked around."""


_already_said: set[str] = set()


def warn_once(message: str, kind: str = "") -> None:
    """Warn once per process, however many layers give the same reason, or one of this `kind`."""
    if (kind or message) not in _already_said:
        warnings.warn(message, FiCompatWarning, stacklevel=3)
        _already_said.add(kind or message)


def log_once(logger: logging.Logger, message: str, level: int = logging.INFO) -> None:
    if logger.isEnabledFor(level) and message not in _already_said:
        logger.log(level, message)
        _already_said.add(message)


def fits_fp32(value: object) -> bool:
    """Is it a finite number where the kernels compute with it?"""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        return False
    try:
        return abs(float(value)) <= _LARGEST_FP32
    except OverflowError:
        return False


def shown(value: object) -> str:
    """Its `repr`, which Python refuses for an integer of thousands of digits."""
    if isinstance(value, int) and value.bit_length() > 256:
        return f"an integer of {value.bit_length()} bits"
    return repr(value)


def suggestion(name: object, known: Iterable[str]) -> str:
    """Return a sentence, with a space before it, that offers the nearest name if one is near."""
    nearest = difflib.get_close_matches(str(name).lower(), list(known), n=1, cutoff=0.5)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def unknown_name(what: str, name: object, known: Iterable[str]) -> InputError:
    """Build the error for a name that is not among `known`, suggesting the nearest."""
    names = list(known)
    guess = suggestion(name, names)
    return InputError(f"Unknown {what} {name!r}.{guess} Choose from: {', '.join(names)}.")
