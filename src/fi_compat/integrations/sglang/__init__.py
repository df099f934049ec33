"""Makes all of SGLang run on the installed FlashInfer, by the table in `engines.sglang`."""

import functools

from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.sglang import (
    activations,
    autotuning,
    children,
    gate_order,
    limits,
    placeholders,
    routing,
    start_up,
)


@functools.cache  # A child process loads the plug-in early, and SGLang then loads it again.
def install() -> None:
    steering = Steering("sglang")
    children.install()
    placeholders.install(steering)
    activations.install()
    routing.install()
    limits.install()
    gate_order.install()
    autotuning.install(steering)
    start_up.install(steering)
