"""`Experts`, a layer as an `nn.Module`."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fi_compat import checks
from fi_compat.errors import InputError, StateDictError
from fi_compat.layer.call import fp8_moe
from fi_compat.layer.validation import ExpertMap, hints_of
from fi_compat.module import write_through
from fi_compat.module.holder import ROUTING, Entry, Holder, Options
from fi_compat.plan import Plan
from fi_compat.routers import Router
from fi_compat.weights import Weights

# Numbers convert without harm among these. FP8 values and E8M0 scales are taken only as they are.
_KINDS = (checks.FLOATS, checks.INTEGERS, (torch.uint8, torch.float8_e8m0fnu))
_UNCHANGED = "These experts were left as they were."


def _is_strict(missing_keys: list[str]) -> bool:
    """Will the `load_state_dict` that fills this list refuse wrong keys?

    PyTorch tells every module `strict=True`, and no hook runs after it has decided. So only that
    call's own frame knows. A loader that walks the modules itself, shard by shard, has none.
    """
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        is_load = frame.f_code.co_name == "load_state_dict"
        if is_load and frame.f_locals.get("missing_keys") is missing_keys:
            return bool(frame.f_locals.get("strict"))
    return False


class Experts(nn.Module):
    """A mixture-of-experts layer that owns the one copy of its weights. Takes `prepare`'s options.

    Its parameters and its state dict have the checkpoint's layout on every backend. Writing into
    them, like `load_state_dict` and `update`, reaches the layer and its captured graphs.
    """

    def __init__(
        self,
        weights: Weights,
        router: Router,
        backend: str = "auto",
        *,
        routing: str = "auto",
        self_check: bool | None = None,
        expert_map: ExpertMap | None = None,
        enable_pdl: bool | None = None,
        tune_max_num_tokens: int | None = None,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__()
        hints = hints_of(enable_pdl, tune_max_num_tokens, batch_invariant)
        options = Options(backend, routing, self_check, hints)
        self._holder = Holder(weights, router, expert_map, options)
        if isinstance(router, nn.Module):  # A user's own, whose tensors then move with ours.
            self.router = router
        self._show()

    @property
    def plan(self) -> Plan:
        """What was chosen on the present device, and why."""
        return self._holder.layer().plan

    def forward(
        self,
        x: Tensor,
        *,
        router_logits: Tensor | None = None,
        topk_ids: Tensor | None = None,
        topk_weights: Tensor | None = None,
        x_scale: Tensor | None = None,
        out: Tensor | None = None,
        topk_ids_out: Tensor | None = None,
    ) -> Tensor:
        """As `fp8_moe`."""
        return fp8_moe(
            x,
            self._holder.layer(),
            router_logits=router_logits,
            topk_ids=topk_ids,
            topk_weights=topk_weights,
            x_scale=x_scale,
            out=out,
            topk_ids_out=topk_ids_out,
        )

    def update(
        self,
        weights: Weights | None = None,
        router: Router | None = None,
        *,
        expert_map: ExpertMap | None = None,
    ) -> None:
        """As `Layer.update`."""
        self._holder.update(weights, router, expert_map)
        self._show()

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        """Some loaders assign new parameters. Their values are taken as any update's are."""
        if name in self._holder.outlines:
            self._load({name: param}, "")
        else:
            super().register_parameter(name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        if name in self._holder.outlines:
            self._load({name: tensor}, "")
        else:
            super().register_buffer(name, tensor, persistent)

    def extra_repr(self) -> str:
        return f"gate_up={list(self._holder.outlines['gate_up'].shape)}, {self._holder.device}"

    def _show(self) -> None:
        """Register a window for each tensor, unless the one that is there still fits."""
        holder = self._holder
        for name, like in holder.outlines.items():
            table: dict[str, Any] = self._buffers if name in ROUTING else self._parameters
            old, wanted = table.get(name), (like.shape, like.dtype, holder.device)
            if old is not None and (old.shape, old.dtype, old.device) == wanted:
                continue
            new = (
                like
                if holder.is_waiting
                else write_through.onto(Entry(holder, name), like, holder.device)
            )
            table[name] = new if name in ROUTING else nn.Parameter(new, requires_grad=False)

    def _load(self, tensors: Mapping[str, object], prefix: str) -> None:
        try:
            self._holder.replace(
                {name: self._fitted(name, each, prefix) for name, each in tensors.items()}
            )
        except InputError as error:
            raise StateDictError(f"{error} {_UNCHANGED}") from None
        self._show()

    def _fitted(self, name: str, value: object, prefix: str) -> Tensor:
        like = self._holder.outlines[name]
        dtypes = next((kind for kind in _KINDS if like.dtype in kind), (like.dtype,))
        tensor = checks.tensor(prefix + name, value, dtypes, like.shape, "what this module holds")
        if tensor.is_meta and not self._holder.is_waiting:
            raise InputError(f"{prefix}{name} is on the meta device, without values.")
        # A window may show this very module, whose memory is about to be written.
        return (
            tensor.detach().clone() if isinstance(tensor, write_through.Window) else tensor.detach()
        )

    def _load_from_state_dict(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        local_metadata: object,
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        arguments = local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        for hook in self._load_state_dict_pre_hooks.values():
            hook(state_dict, prefix, *arguments)
        names = self._holder.outlines
        given = {key.removeprefix(prefix) for key in state_dict if key.startswith(prefix)}
        missing = [prefix + name for name in names if name not in given]
        others = (key for key in given - names.keys() if key.split(".")[0] not in self._modules)
        unexpected = [prefix + key for key in sorted(others)]
        # With no key of ours there is nothing to protect, and the parent's report says more.
        if given or not prefix:
            self._refuse_early(state_dict, prefix, _is_strict(missing_keys), missing, unexpected)
        missing_keys += missing
        unexpected_keys += unexpected
        self._load({name: state_dict[prefix + name] for name in names if name in given}, prefix)

    def _refuse_early(
        self,
        state_dict: Mapping[str, Any],
        prefix: str,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
    ) -> None:
        """Refuse now what PyTorch would refuse only after it has loaded the other keys."""
        for name, child in self.named_children():
            start = f"{prefix}{name}."
            held = child.state_dict(prefix=start, keep_vars=True)
            missing = missing + [key for key in held if key not in state_dict]
            given = {key: each for key, each in state_dict.items() if key.startswith(start)}
            unexpected = unexpected + [key for key in given if key not in held]
            for key in (key for key in held if key in given):
                like = held[key]
                if not isinstance(like, Tensor) or nn.parameter.is_lazy(like):
                    continue
                if getattr(given[key], "shape", None) != like.shape:
                    raise StateDictError(
                        f"{key} is not a tensor of shape {list(like.shape)}. {_UNCHANGED}"
                    )
        if strict and (missing or unexpected):
            raise StateDictError(
                f"Missing keys: {missing}. Unexpected keys: {unexpected}. {_UNCHANGED} "
                "Pass strict=False to load the others."
            )

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        holder = self._holder
        for name in holder.outlines:
            if keep_vars or holder.is_waiting:
                destination[prefix + name] = getattr(self, name)
            else:
                destination[prefix + name] = write_through.filled(
                    Entry(holder, name), holder.saved(name)
                )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Experts":
        """Follow a change of device. The format fixes the types, so a cast changes nothing."""
        holder = self._holder
        device = fn(torch.empty(0, device=holder.device)).device
        if device != holder.device:
            # Only `to_empty` leads off the meta device without an error.
            holder.move(device, placeholders=holder.is_waiting)
            self._show()
        for child in self.children() if recurse else ():
            child._apply(fn)  # type: ignore[no-untyped-call]  # noqa: SLF001
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Buffers arrive as plain tensors, and must show the copy's own values again."""
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for name in ROUTING:
            self._buffers.pop(name, None)
        self._show()
