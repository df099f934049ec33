"""Makes all of vLLM run on the installed FlashInfer, by the table in `fi_compat.engines.vllm`."""

from types import ModuleType

from fi_compat.integrations.common import hooks
from fi_compat.integrations.common.steering import Steering
from fi_compat.integrations.vllm import (
    backend,
    layer_values,
    moe_gate,
    quantiser_calls,
    start_up,
    vetoes,
)


def install(mode: str, has_flashinfer: bool) -> None:
    steering = Steering("vllm") if has_flashinfer else None
    if mode == "backend":
        backend.install()
    else:
        moe_gate.install()
    if steering:
        steering.hide_if_unimportable("flashinfer.comm")
        hooks.after_import("flashinfer", _complete_the_tuner)
        vetoes.install(steering)
        layer_values.install()
        quantiser_calls.install()
    start_up.install(mode, steering)


def _complete_the_tuner(flashinfer: ModuleType) -> None:
    from fi_compat.versions.patches import autotuning

    autotuning.complete()
