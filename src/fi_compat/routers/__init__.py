"""Routers: how a token's logits become its experts and their weights."""

import dataclasses
from typing import Literal

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.routers import selection
from fi_compat.spec import Routing


class Router:
    """Base of all routers. Override `select_experts`, and the router works on every backend.

    Used as it is, it describes a layer that is only ever given `topk_ids` and `topk_weights`.
    """

    weight_on_input: bool = False
    """The weight multiplies the expert's input and not its output."""

    def __init__(self, top_k: int) -> None:
        self.top_k = checks.integer("top_k", top_k, least=1)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Map logits [..., experts] to `(topk_weights, topk_ids)`, each [..., top_k]."""
        raise InputError(
            f"{type(self).__name__} cannot route router_logits. Override select_experts, use a "
            "built-in router, or pass topk_ids and topk_weights."
        )

    def __repr__(self) -> str:
        shown = (
            f"{name}={f'Tensor{list(value.shape)}' if isinstance(value, Tensor) else repr(value)}"
            for name, value in vars(self).items()
            if not name.startswith("_")
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class _BuiltIn(Router):
    bias: Tensor | None = None

    def _routing(self) -> Routing:
        raise NotImplementedError

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Return fp32 weights and int32 ids, best first. A tie goes to the lower id."""
        checks.tensor("logits", logits, checks.FLOATS)
        if logits.ndim == 0:
            raise checks.wrong_shape("logits", logits, "[..., experts]")
        routing, bias = self._routing(), self.bias
        selection.check_fit(routing, logits.shape[-1])
        if bias is not None:
            checks.tensor("bias", bias, checks.FLOATS, logits.shape[-1:], "one value per expert")
            if not logits.is_meta:
                checks.loaded("bias is", bias)
            bias = bias.to(logits.device)
        return selection.select(routing, logits, bias)


def _checked_bias(bias: Tensor | None) -> Tensor | None:
    if bias is not None and checks.tensor("bias", bias, checks.FLOATS).ndim != 1:
        raise checks.wrong_shape("bias", bias, "[experts]")
    return bias


class _Scored(_BuiltIn):
    def __init__(
        self, top_k: int, renormalize: bool, scale: float, n_group: int, topk_group: int
    ) -> None:
        super().__init__(top_k)
        self.renormalize = checks.flag("renormalize", renormalize)
        self.scale = checks.finite("scale", scale)
        self.n_group = checks.integer("n_group", n_group, least=1)
        self.topk_group = checks.integer("topk_group", topk_group, least=1)
        if topk_group > n_group:
            raise InputError(f"topk_group is {topk_group}; expected at most n_group={n_group}.")


class SoftmaxRouter(_Scored):
    """Softmax, then top-k: Qwen3, Qwen3-Next, Mixtral. With groups, DeepSeek-V2.

    `bias` is added to the probabilities, and only steers the choice, as in ERNIE. `logit_bias` is
    the gate's own, as in gpt-oss: it is part of the logits, and so of the weights too.
    """

    bias_is_linear = False

    def __init__(
        self,
        top_k: int,
        renormalize: bool = True,
        *,
        scale: float = 1.0,
        n_group: int = 1,
        topk_group: int = 1,
        bias: Tensor | None = None,
        logit_bias: Tensor | None = None,
    ) -> None:
        super().__init__(top_k, renormalize, scale, n_group, topk_group)
        if bias is not None and logit_bias is not None:
            raise InputError("Got bias and logit_bias; add logit_bias to the logits yourself.")
        if bias is not None or logit_bias is not None:
            self.bias = _checked_bias(logit_bias if bias is None else bias)
            self.bias_is_linear = bias is None

    def _routing(self) -> Routing:
        groups = self.n_group, self.topk_group
        routing = Routing("softmax", self.top_k, self.renormalize, self.scale, *groups)
        if self.bias is None:
            return routing
        return dataclasses.replace(routing, bias="linear" if self.bias_is_linear else "scores")


class SigmoidRouter(_Scored):
    """Top-k of sigmoid plus bias, within the best groups: DeepSeek-V3, Kimi, MiniMax, GLM.

    The bias only steers the choice. With `bias_on_logits` it is added before the sigmoid.
    """

    def __init__(
        self,
        top_k: int,
        bias: Tensor | None = None,
        n_group: int = 1,
        topk_group: int = 1,
        scale: float = 1.0,
        *,
        renormalize: bool = True,
        bias_on_logits: bool = False,
    ) -> None:
        super().__init__(top_k, renormalize, scale, n_group, topk_group)
        self.bias = _checked_bias(bias)
        self.bias_on_logits = checks.flag("bias_on_logits", bias_on_logits)

    def _routing(self) -> Routing:
        groups = self.n_group, self.topk_group
        routing = Routing("sigmoid", self.top_k, self.renormalize, self.scale, *groups)
        if self.bias is None:
            return routing
        return dataclasses.replace(routing, bias="logits" if self.bias_on_logits else "scores")


class SqrtSoftplusRouter(_BuiltIn):
    """Top-k of sqrt(softplus) plus bias, renormalised: DeepSeek-V4. The bias only steers."""

    def __init__(self, top_k: int, bias: Tensor | None = None, scale: float = 1.0) -> None:
        super().__init__(top_k)
        self.bias, self.scale = _checked_bias(bias), checks.finite("scale", scale)

    def _routing(self) -> Routing:
        kind: Literal["scores"] | None = None if self.bias is None else "scores"
        return Routing("sqrt-softplus", self.top_k, True, self.scale, bias=kind)


class HashRouter(Router):
    """DeepSeek-V4's first layers: `table[token id]` lists the experts, and the logits weigh them.

    The call does not see token ids, so pass it what `select_by_token` returns.
    """

    def __init__(self, table: Tensor, scale: float = 1.0) -> None:
        if checks.tensor("table", table, checks.INTEGERS).ndim != 2 or not table.numel():
            raise checks.wrong_shape("table", table, "[vocabulary, top_k]")
        super().__init__(table.shape[1])
        self.table, self.scale = table, checks.finite("scale", scale)

    def select_experts(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        raise InputError(
            "This layer chooses its experts by token id, so router_logits are not enough. Pass "
            "topk_weights and topk_ids from router.select_by_token(logits, token_ids)."
        )

    def select_by_token(self, logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """Map logits [..., experts] and token ids [...] to `(topk_weights, topk_ids)`.

        A token outside the table, or an entry outside the experts, is refused on a CPU. Elsewhere
        that would mean waiting for the device, so such a token gets weights of NaN.
        """
        if not checks.tensor("logits", logits, checks.FLOATS).ndim or not logits.shape[-1]:
            raise checks.wrong_shape("logits", logits, "[..., experts]")
        shape, meaning = logits.shape[:-1], "an id for each row of logits"
        checks.tensor("token_ids", token_ids, checks.INTEGERS, shape, meaning, logits.device)
        if not logits.is_meta:
            checks.loaded("table is", self.table)
        vocabulary, experts = self.table.shape[0], logits.shape[-1]
        rows = token_ids.long().clamp(0, vocabulary - 1)
        listed = self.table.to(logits.device)[rows].long()
        ids = listed.clamp(0, experts - 1)
        is_unknown = (rows != token_ids) | (ids != listed).any(-1)
        if logits.is_cpu and not torch.compiler.is_compiling() and is_unknown.any():
            raise InputError(
                f"token_ids holds {int(token_ids[is_unknown][0])}; expected ids below the table's "
                f"{vocabulary} rows, from 0, whose rows list only the logits' {experts} experts."
            )
        routing = Routing("sqrt-softplus", self.top_k, True, self.scale)
        weights = selection.weigh(routing, logits.float(), ids)
        return weights.masked_fill(is_unknown[..., None], torch.nan), ids.int()


class Llama4Router(_BuiltIn):
    """The best expert alone, with the sigmoid of its logit multiplying its input."""

    weight_on_input = True

    def __init__(self) -> None:
        super().__init__(top_k=1)

    def _routing(self) -> Routing:
        return Routing("sigmoid", self.top_k)


class TopKRouter(_BuiltIn):
    """Top-k with the raw logits as weights."""

    def _routing(self) -> Routing:
        return Routing("raw", self.top_k)


def describe(router: Router) -> tuple[Routing, Tensor | None]:
    """Return a router's arithmetic and bias. An overridden `select_experts` makes it `custom`."""
    if not isinstance(router, Router):
        raise InputError(f"router must be a fi_compat.Router, not {type(router).__name__}.")
    top_k = checks.integer("router.top_k", getattr(router, "top_k", None), least=1)
    routing, bias = Routing("custom", top_k), None
    selects_by = getattr(router.select_experts, "__func__", None)
    if isinstance(router, _BuiltIn) and selects_by is _BuiltIn.select_experts:
        routing, bias = router._routing(), router.bias
    return dataclasses.replace(routing, weight_on_input=bool(router.weight_on_input)), bias


def build(routing: Routing, bias: Tensor | None) -> Router:
    """Invert `describe`, for the routings that models have."""
    if routing.weight_on_input:
        return Llama4Router()
    top_k, renormalize, scale = routing.top_k, routing.renormalize, routing.scale
    n_group, topk_group = routing.n_group, routing.topk_group
    if routing.score == "sqrt-softplus":
        return SqrtSoftplusRouter(top_k, bias, scale)
    if routing.score == "softmax":
        steering, linear = (None, bias) if routing.bias == "linear" else (bias, None)
        return SoftmaxRouter(
            top_k, renormalize, scale=scale, n_group=n_group, topk_group=topk_group,
            bias=steering, logit_bias=linear,
        )  # fmt: skip
    return SigmoidRouter(
        top_k, bias, n_group, topk_group, scale,
        renormalize=renormalize, bias_on_logits=routing.bias == "logits",
    )  # fmt: skip
