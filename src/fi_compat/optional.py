"""The packages that only some features need."""

import importlib.util

from fi_compat.errors import UnsupportedError


def require(package: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise UnsupportedError(
            f"{purpose} needs {package}, which is not installed. Run: pip install {package} "
            f"(fi-compat's extra for it is [{extra}])."
        )
