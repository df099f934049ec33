"""Passes a layer's SwiGLU limit, alpha and beta where SGLang's runners leave them out.

SGLang's settings mean: with `gemm1_alpha`, gpt-oss's SwiGLU; else with `gemm1_clamp_limit`, a cap
after SiLU; else with `swiglu_limit`, a clamp before it.
"""

import functools
from collections.abc import Callable
from types import ModuleType

from fi_compat.engines.sglang_limits import LEAST_CAP_AS_CLAMP
from fi_compat.errors import UnsupportedError
from fi_compat.integrations.common import hooks
from fi_compat.integrations.sglang import runners
from fi_compat.integrations.sglang.protocols import QuantInfo, RunnerConfig

_MXFP4_METHODS = {
    "mxfp4_flashinfer_trtllm_moe": "Mxfp4FlashinferTrtllmMoEMethod",
    "mxfp4_marlin_moe": "Mxfp4MarlinMoEMethod",
}
"""These read only `swiglu_limit`. Marlin is here because the plug-in may fall back to it."""


def install() -> None:
    runners.wrap(_mended)
    for file, name in _MXFP4_METHODS.items():
        module = f"sglang.srt.layers.quantization.{file}"
        hooks.after_import(module, functools.partial(_mend_mxfp4, name))


def _mended(run: runners.Runner) -> runners.Runner:
    import torch

    from fi_compat.fused_moe import overrides

    def with_terms(call: Callable[[], object], layer: QuantInfo, config: RunnerConfig) -> object:
        with overrides.stated(_terms(layer, config)):
            return call()

    # This breaks the graph of --enable-torch-compile, which SGLang allows.
    untraced = torch.compiler.disable(with_terms)  # type: ignore[no-untyped-call]

    @functools.wraps(run)
    def mended(
        dispatch_output: object, quant_info: QuantInfo, runner_config: RunnerConfig,
        *args: object, **kwargs: object,
    ) -> object:  # fmt: skip
        given = dispatch_output, quant_info, runner_config, *args
        if _is_complete(quant_info, runner_config):
            return run(*given, **kwargs)
        return untraced(functools.partial(run, *given, **kwargs), quant_info, runner_config)

    return mended


def _limit(config: RunnerConfig) -> float | None:
    is_swiglu = config.activation == "silu" and config.is_gated
    return (config.gemm1_clamp_limit or config.swiglu_limit) if is_swiglu else None


def _cap(config: RunnerConfig) -> float | None:
    return config.gemm1_clamp_limit if config.gemm1_alpha is None and _limit(config) else None


def _needs_step(layer: QuantInfo, config: RunnerConfig) -> bool:
    """FlashInfer's per-tensor kernels have the cap after SiLU, and no clamp before it."""
    cap = _cap(config)
    return cap is not None and (cap < LEAST_CAP_AS_CLAMP or runners.is_per_tensor(layer))


def _is_complete(layer: QuantInfo, config: RunnerConfig) -> bool:
    """Does SGLang's own call compute the layer's activation?"""
    if not _limit(config):
        return True
    if (
        runners.is_per_tensor(layer)
        or _needs_step(layer, config)
        or layer.gemm1_clamp_limit is None
    ):
        return False
    return config.gemm1_alpha is None or layer.gemm1_beta is not None


def _terms(layer: QuantInfo, config: RunnerConfig) -> dict[str, object]:
    """Made for each call, since they are in the units of scales that an update may change."""
    import torch

    from fi_compat.fused_moe import ActivationType

    weights, is_per_tensor = layer.w13_weight, runners.is_per_tensor(layer)
    # SGLang gives gate and up one scale in these layers. Block scales are applied before a term.
    unit = getattr(layer, "output1_scales_gate_scalar" if is_per_tensor else "g1_alphas", 1)

    def by_expert(value: float | None) -> torch.Tensor:
        assert value is not None
        return weights.new_full(weights.shape[:1], value, dtype=torch.float32)

    terms: dict[str, object] = {"gemm1_clamp_limit": by_expert(_limit(config)) / unit}
    if _needs_step(layer, config):
        terms["activation_type"] = ActivationType.SwigluStep
    if config.gemm1_alpha is not None:
        if is_per_tensor:
            raise UnsupportedError(
                f"This layer's SwiGLU has an alpha of {config.gemm1_alpha}, which FlashInfer's "
                "per-tensor FP8 functions cannot take. Start SGLang with "
                "--moe-runner-backend triton."
            )
        beta = 1.0 if config.gemm1_beta is None else config.gemm1_beta
        terms |= {
            "gemm1_alpha": by_expert(config.gemm1_alpha),
            "gemm1_beta": by_expert(beta) / unit,
        }
    return terms


def _mend_mxfp4(name: str, module: ModuleType) -> None:
    if (kind := getattr(module, name, None)) is None:
        return
    create = kind.create_moe_runner

    @functools.wraps(create)
    def create_moe_runner(method: object, layer: object, moe_runner_config: RunnerConfig) -> None:
        if cap := _cap(moe_runner_config):
            if cap < LEAST_CAP_AS_CLAMP:
                raise UnsupportedError(
                    f"This MXFP4 layer caps its gate at {cap} after SiLU. SGLang's runner can only "
                    "clamp before SiLU, which is too far off for a cap under "
                    f"{LEAST_CAP_AS_CLAMP}. Serve the model in FP8."
                )
            moe_runner_config.swiglu_limit = cap
        create(method, layer, moe_runner_config)

    kind.create_moe_runner = create_moe_runner
