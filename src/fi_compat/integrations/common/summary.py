"""The few lines that each worker logs when it is ready to serve."""

import logging
from collections.abc import Mapping

from fi_compat import __version__, features, ledger

_log = logging.getLogger(__name__)


def log(engine: str, fallbacks: Mapping[str, str]) -> None:
    build = features.probe()
    flashinfer = "no FlashInfer" if build.status == "missing" else f"FlashInfer {build.version}"
    layers = [f"{kind}: {plan}" for kind, plan in ledger.plans.items()]
    taken = "; ".join(f"{part}: {fallback}" for part, fallback in fallbacks.items())
    lines = (
        f"Ready: {engine} on {flashinfer}. fi_compat {__version__} added {ledger.seconds:.1f} s.",
        *(f"  MoE        {each}" for each in layers or ["the engine's own kernels"]),
        f"  Fallbacks  {taken or 'none'}",
    )
    _log.info("\n".join(lines))
