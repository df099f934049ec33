"""The entry points that vLLM and SGLang call in each of their processes."""

import importlib
import logging
import os

from fi_compat.errors import UnsupportedError, unknown_name

_MODES = "rebind", "backend"


def vllm() -> None:
    _start("vllm")


def sglang() -> None:
    _start("sglang")


def _start(engine: str) -> None:
    mode = os.environ.get("FI_COMPAT_PLUGIN")
    if not mode:
        return
    from fi_compat.integrations.engines import hooks

    _show_our_log()
    with hooks.stopping_on_failure():
        if mode not in _MODES:
            raise unknown_name("FI_COMPAT_PLUGIN", mode, _MODES)
        if mode == "backend":
            _register_backend(engine)
        elif hooks.rebind_flashinfer():
            importlib.import_module(f"fi_compat.integrations.engines.{engine}").install()


def _register_backend(engine: str) -> None:
    if engine != "vllm":
        raise UnsupportedError("FI_COMPAT_PLUGIN=backend is for vLLM. In SGLang, set it to rebind.")
    from fi_compat.integrations.engines import vllm as rebinding
    from fi_compat.integrations.engines import vllm_backend

    vllm_backend.install()
    rebinding.install_beside_backend()


def _show_our_log() -> None:
    """An engine shows only its own logger. What the user has set up for ours is left as it is."""
    logger = logging.getLogger("fi_compat")
    if logger.level == logging.NOTSET:
        logger.setLevel(logging.INFO)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(levelname)s [fi_compat] %(message)s"))
        logger.addHandler(handler)
        logger.propagate = False  # SGLang gives the root logger a handler later.
