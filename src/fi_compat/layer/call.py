"""A prepared layer, and `fp8_moe`, which checks a batch and launches it."""

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.layer import custom_op, updating
from fi_compat.layer.batch_checks import BatchChecker
from fi_compat.layer.binding import Binding
from fi_compat.layer.executor import Executor
from fi_compat.layer.validation import ExpertMap
from fi_compat.plan import Choice, Plan
from fi_compat.routers import Router
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors, may_overlap
from fi_compat.weights import Weights

_State = tuple[LayerSpec, Choice, ExpertTensors, bool, bool, Router]


class Layer:
    """A mixture-of-experts layer that is ready to run. Made by `prepare`."""

    def __init__(self, bound: Binding, router: Router) -> None:
        executor = bound.executor
        self._bound, self._executor, self._tensors = bound, executor, bound.tensors
        self._router, self._plan = router, executor.choice.as_plan()
        self._spec, self._device = spec, device = executor.spec, executor.device
        self._checker, self._shortcut = BatchChecker(spec, device), executor.runner.shortcut
        self._asks_router = spec.routing.score == "custom"
        self._name = custom_op.register(executor)

    @property
    def plan(self) -> Plan:
        """What was chosen, and why."""
        return self._plan

    def update(
        self,
        weights: Weights | None = None,
        router: Router | None = None,
        *,
        expert_map: ExpertMap | None = None,
    ) -> None:
        """Copy new values to the layer's own addresses, so that captured graphs follow.

        Sizes, format and the router's arithmetic stay. A refused update changes nothing.
        """
        updating.update(self._bound, self._router, weights, router, expert_map)

    def __repr__(self) -> str:
        return f"Layer({self._router!r}, {self._plan.backend}, {self._plan.routing} routing)"

    def __getstate__(self) -> _State:
        """The executor stays behind, since it holds this process's FlashInfer."""
        bound, choice = self._bound, self._executor.choice
        checking = bound.awaits_check, bound.wants_check
        return self._spec, choice, self._tensors, *checking, self._router

    def __setstate__(self, state: _State) -> None:
        spec, choice, tensors, awaits_check, wants_check, router = state
        executor = Executor.again(spec, choice, tensors.device)
        executor.compile_ahead(tensors)
        Layer.__init__(self, Binding(executor, tensors, awaits_check, wants_check), router)


def fp8_moe(
    x: Tensor,
    layer: Layer,
    *,
    router_logits: Tensor | None = None,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
    topk_ids_out: Tensor | None = None,
) -> Tensor:
    """Run a layer on `x` [..., hidden], given either logits or the chosen experts.

    An id that is negative, or not below the number of experts, is skipped. An FP8 `x` comes with
    `x_scale`. The result is shaped like `x`, in its dtype (bf16 for FP8), or is `out`. It carries
    no gradient. `topk_ids_out` is filled with the global ids that the logits chose.
    """
    if not isinstance(layer, Layer):
        raise InputError(f"layer is a {type(layer).__name__}; expected what prepare() returned.")
    if (
        isinstance(x_scale, Tensor)
        and not torch.compiler.is_compiling()
        and layer._shortcut is not None
        and router_logits is not None
        and topk_ids is topk_weights is topk_ids_out is None
        and x_scale.ndim == 2
    ):
        try:
            (tokens, blocks), (down, across) = x_scale.shape, x_scale.stride()
            turned = x_scale.as_strided((blocks, tokens), (across, down))  # Quicker than t().
        except RuntimeError:
            raise checks.not_dense("x_scale", x_scale) from None
        result = layer._shortcut(layer._tensors, x, turned, router_logits, out, None)
        if result is not None:
            return result

    batch = layer._checker.checked(
        layer._tensors, out, x, x_scale, router_logits, topk_ids, topk_weights
    )
    if topk_ids_out is not None:
        _check_ids_out(layer, x.shape[:-1], topk_ids_out, router_logits, out)
    is_flat = x.ndim == 2
    if not is_flat:
        batch = _flat(batch)
    if batch.logits is not None and (layer._asks_router or topk_ids_out is not None):
        topk_weights, topk_ids = _chosen(layer, batch.logits)
        batch = Batch(batch.x, batch.x_scale, None, topk_ids, topk_weights)
    if torch.compiler.is_compiling():
        dtype = batch.new_output().dtype if out is None else out.dtype
        rows, *rest = batch.detached()
        result = custom_op.fp8_moe(rows, rest, layer._tensors.flat(), layer._name, dtype)
        result = result if out is None else out.copy_(result.view(x.shape))
    else:
        result = layer._executor.launch(layer._tensors, batch, out)
    if topk_ids_out is not None and topk_ids is not None:
        topk_ids_out.detach().copy_(topk_ids.reshape(topk_ids_out.shape))
    return result if is_flat or out is not None else result.view(x.shape)


def _flat(batch: Batch) -> Batch:
    x = batch.x.reshape(-1, batch.x.shape[-1])
    routing = batch.logits, batch.ids, batch.weights  # PyTorch 2.7 cannot trace a slice of it.
    rows = (None if t is None else t.reshape(x.shape[0], t.shape[-1]) for t in routing)
    return Batch(x, batch.x_scale, *rows)


def _check_ids_out(
    layer: Layer, tokens: torch.Size, ids: Tensor, logits: Tensor | None, out: Tensor | None
) -> None:
    if logits is None:
        raise InputError("topk_ids_out is given without router_logits, so nothing is chosen here.")
    choice = layer._executor.choice
    if choice.routing == "native" and choice.routing_is_named:
        raise InputError(
            'topk_ids_out needs our router, but this layer was prepared with routing="native". '
            "Prepare it without that."
        )
    wanted, meaning = (*tokens, layer._spec.routing.top_k), "the router's top_k per token of x"
    dtypes = (
        (torch.int16, *checks.INTEGERS) if layer._spec.num_experts <= 2**15 else checks.INTEGERS
    )
    checks.tensor("topk_ids_out", ids, dtypes, wanted, meaning, layer._device)
    checks.writable("topk_ids_out", ids)
    if out is None or torch.compiler.is_compiling():
        return
    # Strided ones may be the columns of one buffer, whose spans meet without harm.
    if out.is_contiguous() and ids.is_contiguous() and may_overlap(out, ids):
        raise InputError("topk_ids_out overlaps out; expected memory of its own.")


def _chosen(layer: Layer, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The weights and ids for logits [tokens, experts], from our router or a user's."""
    if not layer._asks_router:
        return layer._executor.external_router(layer._tensors, logits)
    choice = layer._router.select_experts(logits)
    if not isinstance(choice, (tuple, list)) or len(choice) != 2:
        raise InputError(
            f"select_experts returned a {type(choice).__name__}; expected (topk_weights, topk_ids)."
        )
    origin = " from select_experts, which returns (topk_weights, topk_ids),"
    (weights, ids), top_k = choice, layer._spec.routing.top_k
    layer._checker.check_choice(
        logits.shape[:1], top_k, f"topk_ids{origin}", ids, f"topk_weights{origin}", weights
    )
    return weights, ids
