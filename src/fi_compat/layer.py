"""`prepare`, which checks, chooses and repacks once, and `fp8_moe`, which only launches."""

import torch
from torch import Tensor

from fi_compat import binding, checks, custom_op, fp8, routers, selection
from fi_compat.backends.pack import Batch, as_stored
from fi_compat.backends.trtllm.packing import has_large_bias, has_tiny_scales
from fi_compat.backends.trtllm.runner import TrtllmRunner
from fi_compat.errors import InputError
from fi_compat.plan import Plan
from fi_compat.routers import Router
from fi_compat.sharding import MXFP8_GROUP
from fi_compat.spec import BLOCK, LayerSpec
from fi_compat.weights import Weights
from fi_compat.weights.base import check_scale_values

_INPUTS = (*checks.HALVES, fp8.DTYPE)


class Layer:
    """A mixture-of-experts layer that is ready to run. Made by `prepare`."""

    def __init__(
        self, spec: LayerSpec, router: Router, bound: binding.Binding, input_scale: Tensor | None
    ) -> None:
        self._plan, self._runner, self._pack = bound
        self._name = custom_op.register(bound, spec)
        self._spec, self._router, self._input_scale = spec, router, input_scale
        self._device = bound.pack.w1.device
        self._one_of_several = self._device.type == "cuda" and torch.cuda.device_count() > 1
        self._shortcut = bound.runner.shortcut if isinstance(bound.runner, TrtllmRunner) else None

    @property
    def plan(self) -> Plan:
        """What was chosen, and why."""
        return self._plan

    def __repr__(self) -> str:
        return f"Layer({self._router!r}, {self._plan.backend}, {self._plan.routing} routing)"


def prepare(
    weights: Weights,
    router: Router,
    backend: str = "auto",
    *,
    routing: str = "auto",
    self_check: bool | None = None,
) -> Layer:
    """Choose how to run a layer on its weights' device, and put the weights in that form.

    `backend` is "auto", "trtllm", "triton" or "reference", and `routing` is "auto", "native" or
    "external". One that is named is used or refused, never swapped. `self_check=False` skips
    the comparison with the reference, as FI_COMPAT_SELF_CHECK=0 does by default.
    """
    if not isinstance(weights, Weights):
        raise InputError(
            f"weights is a {type(weights).__name__}; expected a weights object such as "
            "BlockFp8Weights(gate_up, gate_up_scale, down, down_scale)."
        )
    device, experts = weights.gate_up.device, weights.num_experts
    assert experts is not None
    if device.type == "meta":
        raise InputError("weights are on the meta device; load their values before prepare.")
    arithmetic, bias = routers.describe(router)
    selection.check_fit(arithmetic, experts)
    if bias is not None:
        checks.tensor("bias", bias, checks.FLOATS, (experts,), "one value per expert of the layer")
        bias = bias.detach().to(device, torch.float32, copy=True).contiguous()

    source = as_stored(weights, bias)
    can_read = not binding.is_capturing(device)
    if can_read:
        check_scale_values(weights)
        if bias is not None and bias.isnan().any():
            raise InputError("bias holds NaN; check that the router's bias was loaded.")
    local, hidden, intermediate = weights._sizes()
    spec = LayerSpec(
        weights._format,
        experts,
        local,
        weights.expert_offset,
        hidden,
        intermediate,
        arithmetic,
        static_scales=source.input_scale is not None,
        large_bias=bias is not None and (not can_read or has_large_bias(source)),
        tiny_scales=can_read and has_tiny_scales(source),
    )
    bound = binding.bind(spec, source, backend, routing, self_check)
    return Layer(spec, router, bound, source.input_scale)


def fp8_moe(
    x: Tensor,
    layer: Layer,
    *,
    router_logits: Tensor | None = None,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
    x_scale: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Run a layer on `x` [..., hidden], given either logits or the chosen experts.

    An id that is negative, or not below the number of experts, is skipped. An FP8 `x` comes with
    `x_scale`. The result is shaped like `x`, in its dtype (bf16 for FP8), or is `out`. It carries
    no gradient.
    """
    if not isinstance(layer, Layer):
        raise InputError(f"layer is a {type(layer).__name__}; expected what prepare() returned.")
    if (
        isinstance(x_scale, Tensor)
        and not torch.compiler.is_compiling()
        and layer._shortcut is not None
        and router_logits is not None
        and topk_ids is topk_weights is None
        and x_scale.ndim == 2
        and (not layer._one_of_several or torch.cuda.current_device() == layer._device.index)
    ):
        (tokens, blocks), (down, across) = x_scale.shape, x_scale.stride()
        turned = x_scale.as_strided((blocks, tokens), (across, down))  # Quicker than t().
        result = layer._shortcut.run(layer._pack, x, turned, router_logits, out, None)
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

    batch = Batch(x, x_scale, router_logits, topk_ids, topk_weights)
    if len(shape) != 2 or torch.is_grad_enabled():
        batch = _flat_and_detached(batch, len(shape) != 2)
    return _launch(layer, batch, shape, out)


def _launch(layer: Layer, batch: Batch, shape: torch.Size, out: Tensor | None) -> Tensor:
    if torch.compiler.is_compiling():
        dtype = batch.new_output().dtype if out is None else out.dtype
        result: Tensor = custom_op.fp8_moe(
            batch.x, list(batch[1:]), list(layer._pack), layer._name, dtype
        )
        return result.view(shape) if out is None else out.copy_(result.view(shape))
    if layer._one_of_several and torch.cuda.current_device() != layer._device.index:
        with torch.cuda.device(layer._device):
            return _launch(layer, batch, shape, out)

    target = None
    if (
        out is not None
        and out.is_contiguous()
        and not out.requires_grad
        and out.data_ptr() % 16 == 0
    ):
        target = out if len(shape) == 2 else out.view(batch.x.shape)
    result = layer._runner(layer._pack, batch, target) if 0 not in shape else batch.new_output()
    if out is None:
        return result if len(shape) == 2 else result.view(shape)
    if target is None:
        out.detach().copy_(result.view(shape))
    return out


def _flat_and_detached(batch: Batch, flatten: bool) -> Batch:
    if not flatten and not any(each is not None and each.requires_grad for each in batch):
        return batch
    x, x_scale, *routing = (None if each is None else each.detach() for each in batch)
    assert x is not None
    rows = (None if each is None else each.reshape(-1, each.shape[-1]) for each in routing)
    return Batch(x.reshape(-1, x.shape[-1]), x_scale, *rows)


def _activation_scale(layer: Layer, x: Tensor, x_scale: Tensor | None) -> Tensor:
    """Check `x_scale`, and return it as [scales per token, tokens]."""
    spec = layer._spec
    if spec.format == "nvfp4":
        raise InputError(
            f"x is {x.dtype}{'' if x_scale is None else ' with x_scale'}; NVFP4 weights expect x "
            "in bf16 or fp16, and no x_scale. fi_compat.fused_moe.trtllm_fp4_block_scale_moe takes "
            "input that is already NVFP4."
        )
    if x.dtype != fp8.DTYPE:
        raise InputError(f"x_scale is given, but x is {x.dtype}; expected x in {fp8.DTYPE}.")
    if spec.format == "mxfp8" and spec.routing.weight_on_input:
        raise InputError(
            f"x is {fp8.DTYPE}, but this router weights the input, which MXFP8's power-of-two "
            "scales cannot do without rounding it again; expected x in bf16 or fp16."
        )
    if x_scale is None:
        if layer._input_scale is None:
            raise InputError(f"x is {fp8.DTYPE}; expected x_scale too, or x in bf16 or fp16.")
        return layer._input_scale
    if spec.format == "per-tensor":
        if checks.tensor("x_scale", x_scale, (torch.float32,), device=layer._device).numel() != 1:
            raise checks.wrong_shape("x_scale", x_scale, "a single value, for per-tensor weights")
        return x_scale.reshape(1, 1)
    dtypes: tuple[torch.dtype, ...] = (torch.float32,)
    if spec.format == "mxfp8":
        width, dtypes = spec.hidden // MXFP8_GROUP, (torch.uint8, torch.float8_e8m0fnu)
        meaning = f"an E8M0 scale per token and {MXFP8_GROUP} values, not swizzled"
    elif spec.format == "block":
        width = spec.hidden // BLOCK
        meaning = f"a scale per token and {BLOCK} values (pass FlashInfer's layout as x_scale.T)"
    else:
        width, meaning = 1, "one scale per token"
    wanted = (*x.shape[:-1], width)
    checks.tensor("x_scale", x_scale, dtypes, wanted, meaning, layer._device)
    if spec.format == "mxfp8":
        x_scale = x_scale.view(torch.uint8)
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
    wanted, meaning = (*tokens, layer._spec.routing.top_k), "the router's top_k per token of x"
    checks.tensor(f"topk_ids{origin}", ids, checks.INTEGERS, wanted, meaning, layer._device)
    checks.tensor(f"topk_weights{origin}", weights, checks.FLOATS, wanted, meaning, layer._device)


def _ask_router(layer: Layer, logits: Tensor) -> tuple[Tensor, Tensor]:
    """Call a user's router, always with [tokens, experts]."""
    logits = logits.reshape(-1, logits.shape[-1])
    choice = layer._router.select_experts(logits)
    if not isinstance(choice, tuple | list) or len(choice) != 2:
        raise InputError(
            f"select_experts returned a {type(choice).__name__}; expected (topk_weights, topk_ids)."
        )
    origin = " from select_experts, which returns (topk_weights, topk_ids),"
    _check_choice(layer, logits.shape[:1], choice[1], choice[0], origin)
    return choice[0], choice[1]
