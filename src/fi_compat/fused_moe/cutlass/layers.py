"""Plans each layer on first sight: for our own kernels, or for FlashInfer's function."""

from typing import cast

import torch
from torch import Tensor

from fi_compat import checks, features, plan
from fi_compat.backends import variables
from fi_compat.errors import UnsupportedError, warn_once
from fi_compat.fused_moe import cache
from fi_compat.fused_moe.arguments import OMITTED, Arguments, hints_of, unwritten_results
from fi_compat.fused_moe.cutlass import describe, keywords, own_kernels
from fi_compat.fused_moe.cutlass.describe import WEIGHTS, Description
from fi_compat.fused_moe.cutlass.pass_through import PassingOn
from fi_compat.fused_moe.enums import ActivationType, by_name
from fi_compat.layer import binding
from fi_compat.layer.executor import Executor
from fi_compat.tensors import Batch, is_capturing
from fi_compat.versions import library
from fi_compat.versions.cutlass.call import FUNCTION, MICROSCALED, Call

_FLAGS = "use_packed_weights", "use_wfp4afp8_humming", "min_latency_mode", "cluster_rank"
_IF_GIVEN = "input_sf", "profile_ids", "clamped_relu2_limit", "situ_beta", "situ_linear_beta"


def call(given: Arguments, unknown: tuple[str, ...] = ()) -> list[Tensor]:
    """`unknown` names those of the arguments that only a newer build has."""
    if given["backend"] != "cutlass":
        return _to_another_backend(given)
    asked = (*_only_flashinfer_honours(given), *unknown)
    key, weights = (describe.outline(given), asked), given[WEIGHTS[0]]
    if weights is None:
        raise checks.not_dense(WEIGHTS[0], weights)
    layer: CutlassLayer
    for known, layer in cache.by_address.get(weights.data_ptr(), ()):  # noqa: B007
        if known == key:
            break
    else:
        layer = CutlassLayer(given, asked)
        cache.keep(weights, key, layer)
    return layer.run(given)


def _only_flashinfer_honours(given: Arguments) -> list[str]:
    names = [name for name in _IF_GIVEN if given[name] is not None]
    names += [name for name in _FLAGS if given[name]]
    names += ["cluster_size"] * (given["cluster_size"] != 1)
    choice = given["nvfp4_4over6"]
    return names + ["nvfp4_4over6"] * (choice is not None and choice is not OMITTED)


def _to_another_backend(given: Arguments) -> list[Tensor]:
    """FlashInfer's other backends have their own layouts and results, and none of these defects."""
    build = features.probe()
    activation = by_name(ActivationType, "activation_type", given["activation_type"])
    as_given = Description(Call(build, None, MICROSCALED, 1), activation, ())
    return cast(list[Tensor], library.function(FUNCTION)(**keywords.in_this_build(as_given, given)))


class CutlassLayer:
    """Keeps no tensor of the caller's."""

    def __init__(self, given: Arguments, asked: tuple[str, ...]) -> None:
        self._description, self._asked = describe.describe(given), asked
        self._device, self._shape = given[WEIGHTS[1]].device, given[WEIGHTS[1]].shape
        self._x_scale: Tensor | None = None
        # Captured graphs read the constants of the executor that they were captured with.
        self._executors: dict[str | None, Executor] = {}
        self._plan(given)

    def expire(self) -> None:
        self._is_expired = True

    def _plan(self, given: Arguments) -> None:
        executor, why = self._bound(given)
        self._passing_on = None if executor else PassingOn(self._description, given, why)
        self.executor = executor and self._executors.setdefault(executor.choice.backend, executor)
        if executor and self._x_scale is None:
            self._x_scale = own_kernels.unit_scale(executor.spec, self._device)
        self._is_expired = False

    def _bound(self, given: Arguments) -> tuple[Executor | None, str]:
        """Return what our backends run the layer on, or else the reason why they do not."""
        description, backend = self._description, variables.backend()
        if reason := plan.why_passed_on(description.call, backend):
            return None, reason
        objections = [f"{name} needs FlashInfer's own kernel" for name in self._asked]
        reason = "; ".join([*objections, *own_kernels.objections(description, given)])
        if not reason:
            spec = own_kernels.layer_spec(description, given)
            tensors = own_kernels.tensors_of(spec, given)
            try:
                return binding.bind(spec, tensors, backend, "auto", None).executor, ""
            except UnsupportedError as refusal:
                reason = str(refusal)
        if backend != "auto":
            raise UnsupportedError(
                f"{variables.BACKEND}={backend} cannot run this call to {FUNCTION}: {reason}"
            )
        if objections:
            return None, reason
        warn_once(f"{FUNCTION} goes to FlashInfer's kernels and not to ours: {reason}")
        return None, "ours cannot run it, as the warning before this says"

    def run(self, given: Arguments) -> list[Tensor]:
        if self._is_expired and not is_capturing(self._device):
            self._plan(given)
        batch, output = self._checked(given)
        executor = self.executor
        if executor is not None:
            tensors = own_kernels.tensors_of(executor.spec, given)
            executor.launch(tensors, batch, output)
        elif len(output):
            assert self._passing_on is not None
            with torch.no_grad():
                self._passing_on(given, batch.detached(), output)
        return [output, *unwritten_results(output, self._shape[0])]

    def _checked(self, given: Arguments) -> tuple[Batch, Tensor]:
        device, hidden, call = self._device, self._shape[1], self._description.call
        x, output, dtype = given["input"], given["output"], given["output_dtype"]
        checks.tensor("input", x, (x.dtype,), device=device)
        if x.ndim != 2 or not (call.kind.may_pack_input or x.shape[1] == hidden):
            raise checks.wrong_shape("input", x, f"[tokens, {hidden}], to suit {WEIGHTS[1]}")
        tokens = x.shape[0]
        shape, meaning = (tokens, call.top_k), "[tokens, top_k]"
        ids, weights = given["token_selected_experts"], given["token_final_scales"]
        checks.tensor("token_selected_experts", ids, checks.INTEGERS, shape, meaning, device)
        if weights is None:
            weights = torch.ones(shape, dtype=torch.float32, device=device)
        checks.tensor("token_final_scales", weights, checks.FLOATS, shape, meaning, device)
        hints_of(given["enable_pdl"], given["tune_max_num_tokens"], given["workspace_buffer"], None)
        if output is None:
            output = torch.empty((tokens, hidden), dtype=dtype, device=device)
        else:
            meaning = "a row for each token, in output_dtype"
            checks.tensor("output", output, (dtype,), (tokens, hidden), meaning, device)
            checks.writable("output", output)
        return Batch(x, self._x_scale, None, ids, weights), output
