"""The entry points that vLLM and SGLang call in each of their processes."""

import importlib.util
import logging
import os


def vllm() -> None:
    _start("vllm")


def sglang() -> None:
    _start("sglang")


def _start(engine: str) -> None:
    mode = os.environ.get("FI_COMPAT_PLUGIN")
    if not mode:
        return
    from fi_compat.engines import modes
    from fi_compat.integrations.common import hooks
    from fi_compat.rebinding import rebind_now

    _show_our_log()
    with hooks.stopping_on_failure():
        modes.check(mode, engine)
        has_flashinfer = importlib.util.find_spec("flashinfer") is not None
        if has_flashinfer:
            hooks.after_import("flashinfer", lambda flashinfer: rebind_now())
        elif mode == "rebind":  # No call could go wrong.
            hooks.warn("FI_COMPAT_PLUGIN has no effect: FlashInfer is not installed.")
            return
        if engine == "vllm":
            from fi_compat.integrations import vllm as in_vllm

            in_vllm.install(mode, has_flashinfer)
        else:
            from fi_compat.integrations import sglang as in_sglang

            in_sglang.install()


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
