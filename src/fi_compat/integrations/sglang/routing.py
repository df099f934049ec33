"""Has SGLang route by itself where its call to FlashInfer would not compute the layer's routing.

Its trtllm runners ignore `apply_router_weight_on_input`, which Llama 4 sets, and the per-tensor one
rounds fp32 logits to bf16. torch.compile traces this code with theirs.
"""

import dataclasses
import functools
import importlib
from typing import cast

from fi_compat.errors import UnsupportedError
from fi_compat.integrations.sglang import runners
from fi_compat.integrations.sglang.protocols import Choice, Dispatched, QuantInfo, RunnerConfig


def install() -> None:
    runners.wrap(_mended)


def _mended(run: runners.Runner) -> runners.Runner:
    methods = importlib.import_module("sglang.srt.layers.moe.utils").RoutingMethodType
    deepseek, as_given = int(methods.DeepSeekV3), int(methods.TopK)

    @functools.wraps(run)
    def mended(
        dispatch_output: Dispatched, quant_info: QuantInfo, runner_config: RunnerConfig,
        *args: object, **kwargs: object,
    ) -> object:  # fmt: skip
        if runner_config.apply_router_weight_on_input:
            dispatch_output = _weighted(_routed(dispatch_output))
            quant_info = dataclasses.replace(quant_info, routing_method_type=as_given)
        elif quant_info.routing_method_type != deepseek and _rounds(dispatch_output, quant_info):
            dispatch_output = _routed(dispatch_output)
        return run(dispatch_output, quant_info, runner_config, *args, **kwargs)

    return mended


def _rounds(dispatched: Dispatched, quant_info: QuantInfo) -> bool:
    if not runners.is_per_tensor(quant_info):
        return False
    logits = getattr(dispatched.topk_output, "raw_router_logits", None)
    return logits is not None and logits.itemsize > 2


def _routed(dispatched: Dispatched) -> Dispatched:
    choose = getattr(dispatched.topk_output, "to_standard", None)
    return dispatched if choose is None else dispatched._replace(topk_output=choose())


def _weighted(dispatched: Dispatched) -> Dispatched:
    """Put each token's one weight on its input, and leave a weight of 1 for the output."""
    x, choice = dispatched.hidden_states, cast(Choice, dispatched.topk_output)
    if dispatched.hidden_states_scale is not None:
        raise _refusal("its input is quantised before it is dispatched")
    if not hasattr(choice, "topk_weights"):
        raise _refusal("its router gives only packed ids and weights")
    weights = choice.topk_weights
    if weights.shape[1] != 1:
        raise _refusal(
            f"it chooses {weights.shape[1]} experts for a token, each with its own input"
        )
    changes = {
        "hidden_states": (x * weights).to(x.dtype),
        "topk_output": choice._replace(topk_weights=weights.new_ones(weights.shape)),
    }
    if hasattr(dispatched, "hidden_states_pre_quant"):  # That is the input without its weight.
        changes["hidden_states_pre_quant"] = None
    return dispatched._replace(**changes)


def _refusal(cause: str) -> UnsupportedError:
    return UnsupportedError(
        "This layer puts the router's weight on the experts' input, which SGLang's trtllm runner "
        f"leaves out, and fi_compat cannot put it there: {cause}. Start SGLang with "
        "--moe-runner-backend triton."
    )
