"""A prepared layer, and `fp8_moe`, which checks a batch and launches it."""

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.backends.tensors import Batch, ExpertTensors, may_overlap
from fi_compat.errors import InputError
from fi_compat.layer import custom_op, updating
from fi_compat.layer.binding import Binding
from fi_compat.layer.executor import Executor
from fi_compat.layer.intake import ExpertMap
from fi_compat.numerics import codecs, fp8
from fi_compat.plan import Choice, Plan
from fi_compat.routers import Router
from fi_compat.spec import LayerSpec
from fi_compat.weights import Weights

_INPUTS = (*checks.HALVES, fp8.DTYPE)
_State = tuple[LayerSpec, Choice, ExpertTensors, bool, bool, Router]


class Layer:
    """A mixture-of-experts layer that is ready to run. Made by `prepare`."""

    def __init__(self, bound: Binding, router: Router) -> None:
        executor = bound.executor
        self._bound, self._executor, self._tensors = bound, executor, bound.tensors
        self._router, self._plan = router, executor.choice.as_plan()
        self._spec, self._device = executor.spec, executor.device
        self._shortcut = executor.runner.shortcut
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
        return (
            self._spec,
            choice,
            self._tensors,
            bound.awaits_check,
            bound.wants_check,
            self._router,
        )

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

    spec, device = layer._spec, layer._device
    shape = checks.tensor("x", x, _INPUTS, device=device).shape
    if not shape or shape[-1] != spec.hidden:
        raise checks.wrong_shape("x", x, f"[..., {spec.hidden}], the layer's hidden size")
    if x_scale is not None or x.dtype == fp8.DTYPE:
        x_scale = _activation_scale(layer, x, x_scale)
    if out is not None:
        dtypes = checks.HALVES if x.dtype == fp8.DTYPE else (x.dtype,)
        checks.tensor("out", out, dtypes, shape, "the shape of x", device)
        checks.writable("out", out)
    if topk_ids_out is not None:
        _check_ids_out(layer, shape[:-1], topk_ids_out, router_logits, out)

    if router_logits is None:
        _check_choice(layer, shape[:-1], topk_ids, topk_weights, "")
    elif topk_ids is not None or topk_weights is not None:
        raise InputError("Got router_logits and topk_ids or topk_weights; expected only one kind.")
    else:
        wanted = (*shape[:-1], spec.num_experts)
        meaning = "one logit per token of x and expert of the whole layer"
        checks.tensor("router_logits", router_logits, checks.FLOATS, wanted, meaning, device)
        if spec.routing.score == "custom":
            topk_weights, topk_ids = _ask_router(layer, router_logits)
            router_logits = None
        elif topk_ids_out is not None:
            logits, router_logits = router_logits.reshape(-1, spec.num_experts), None
            topk_weights, topk_ids = layer._executor.own_router(layer._tensors, logits)

    batch = Batch(x, x_scale, router_logits, topk_ids, topk_weights)
    if len(shape) != 2:
        batch = _flat(batch)
    if torch.compiler.is_compiling():
        dtype = batch.new_output().dtype if out is None else out.dtype
        x, *rest = batch.detached()
        result = custom_op.fp8_moe(x, rest, layer._tensors.flat(), layer._name, dtype).view(shape)
        result = result if out is None else out.copy_(result)
    else:
        result = layer._executor.launch(layer._tensors, batch, out)
    if topk_ids_out is not None and topk_ids is not None:
        topk_ids_out.detach().copy_(topk_ids.reshape(topk_ids_out.shape))
    return result if len(shape) == 2 or out is not None else result.view(shape)


def _flat(batch: Batch) -> Batch:
    x = batch.x.reshape(-1, batch.x.shape[-1])
    routing = batch.logits, batch.ids, batch.weights  # PyTorch 2.7 cannot trace a slice of it.
    rows = (None if t is None else t.reshape(x.shape[0], t.shape[-1]) for t in routing)
    return Batch(x, batch.x_scale, *rows)


def _activation_scale(layer: Layer, x: Tensor, x_scale: Tensor | None) -> Tensor:
    """Check `x_scale`, and return it as [scales per token, tokens]."""
    spec, format = layer._spec, layer._spec.format.input
    if format.values_per_byte > 1:
        raise InputError(
            f"x is {x.dtype}{'' if x_scale is None else ' with x_scale'}; {format.title} weights "
            "expect x in bf16 or fp16, and no x_scale. "
            "fi_compat.fused_moe.trtllm_fp4_block_scale_moe takes input that is already FP4."
        )
    if x.dtype != fp8.DTYPE:
        raise InputError(f"x_scale is given, but x is {x.dtype}; expected x in {fp8.DTYPE}.")
    held_as = codecs.scale_type(format)
    if held_as != torch.float32 and spec.routing.weight_on_input:
        raise InputError(
            f"x is {fp8.DTYPE}, but this router weights the input, which {format.title}'s coarse "
            "scales cannot do without rounding it again; expected x in bf16 or fp16."
        )
    if x_scale is None:
        if (static := layer._tensors.first.input_scale) is None:
            raise InputError(f"x is {fp8.DTYPE}; expected x_scale too, or x in bf16 or fp16.")
        return static
    dtypes, tile = codecs.accepted_scale_types(format), format.input_scale
    if tile.is_whole:
        if checks.tensor("x_scale", x_scale, dtypes, device=layer._device).numel() != 1:
            raise checks.wrong_shape("x_scale", x_scale, "a single value, for per-tensor weights")
        return x_scale.reshape(1, 1)
    width, meaning = 1, "one scale per token"
    if tile.columns:
        width = spec.hidden // tile.columns
        # No number goes into this text: torch.compile may hold it as a symbol.
        meaning += " and block of its values, not swizzled"
        meaning += " (pass FlashInfer's layout as x_scale.T)" * (held_as == torch.float32)
    wanted = (*x.shape[:-1], width)
    checks.tensor("x_scale", x_scale, dtypes, wanted, meaning, layer._device)
    if x_scale.dtype != held_as:
        x_scale = x_scale.view(held_as)
    return (x_scale if len(wanted) == 2 else x_scale.reshape(-1, width)).t()


def _check_choice(
    layer: Layer, tokens: torch.Size, ids: object, weights: object, origin: str
) -> None:
    if ids is None or weights is None:
        given = "topk_ids" if ids is not None else "topk_weights" if weights is not None else None
        raise InputError(
            f"Got {f'only {given}' if given else 'no routing'}{origin}; expected router_logits, "
            "or both topk_ids and topk_weights."
        )
    ids = checks.tensor(f"topk_ids{origin}", ids, checks.INTEGERS, device=layer._device)
    if not ids.ndim or ids.shape[:-1] != tokens:
        wanted = ", ".join([*map(str, tokens), "choices"])
        raise checks.wrong_shape(f"topk_ids{origin}", ids, f"[{wanted}], a row per token of x")
    meaning = "a weight for each of topk_ids"
    checks.tensor(f"topk_weights{origin}", weights, checks.FLOATS, ids.shape, meaning, ids.device)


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


def _ask_router(layer: Layer, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Call a user's router, always with [tokens, experts]."""
    logits = logits.reshape(-1, logits.shape[-1])
    choice = layer._router.select_experts(logits)
    if not isinstance(choice, (tuple, list)) or len(choice) != 2:
        raise InputError(
            f"select_experts returned a {type(choice).__name__}; expected (topk_weights, topk_ids)."
        )
    origin = " from select_experts, which returns (topk_weights, topk_ids),"
    _check_choice(layer, logits.shape[:1], choice[1], choice[0], origin)
    wanted, meaning = (logits.shape[0], layer._spec.routing.top_k), "the router's top_k per token"
    checks.tensor(f"topk_ids{origin}", choice[1], checks.INTEGERS, wanted, meaning)
    return choice[0], choice[1]
