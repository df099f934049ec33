"""The variables that turn the plug-in on, and what each of its modes needs of an engine."""

import os

from fi_compat.engines import source
from fi_compat.errors import UnsupportedError, unknown_name

_MODES = "rebind", "backend"


def check(mode: str, name: str, engine: source.Source | None = None) -> None:
    """Raise if the engine of this name cannot start in this mode. `engine`: if not installed."""
    if mode not in _MODES:
        raise unknown_name("FI_COMPAT_PLUGIN", mode, _MODES)
    if mode == "rebind":
        return
    if name != "vllm":
        raise UnsupportedError("FI_COMPAT_PLUGIN=backend is for vLLM. In SGLang, set it to rebind.")
    vllm = engine or source.installed(name)
    if vllm is None or "def get_moe_backends" not in (vllm.text("platforms/interface.py") or ""):
        raise UnsupportedError(
            "FI_COMPAT_PLUGIN=backend needs a vLLM with a registry of MoE backends, such as "
            "0.35.0, and this one has none. Set FI_COMPAT_PLUGIN=rebind."
        )


def excluding_variable(name: str) -> str | None:
    """Return the engine's variable for its list of plug-ins, if that list leaves us out."""
    variable = f"{name.upper()}_PLUGINS"
    listed = os.environ.get(variable)
    if listed is not None and name == "sglang":  # It allows spaces, and takes empty for unset.
        listed = listed.replace(" ", "") or None
    return variable if listed is not None and "fi_compat" not in listed.split(",") else None
