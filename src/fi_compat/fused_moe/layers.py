"""The layers behind the drop-in functions: each is planned on first sight, and then only launched.

A layer here keeps no tensor of the caller's, so weights that are updated in place are read afresh.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fi_compat import checks
from fi_compat.backends import variables
from fi_compat.backends.base import Shortcut
from fi_compat.backends.external_router import ExternalRouter
from fi_compat.errors import UnsupportedError, WrongIfDirect, warn_once
from fi_compat.fused_moe import arguments, cache, describe, emulation, known_options, shared_experts
from fi_compat.fused_moe.arguments import Arguments, Given, Inputs, hints_of, unpack_choice
from fi_compat.fused_moe.describe import PLAIN, Arithmetic, Settings
from fi_compat.fused_moe.extras import in_this_build
from fi_compat.layer import binding
from fi_compat.layer.batch_checks import BatchChecker, input_types
from fi_compat.layer.executor import Executor, is_writable
from fi_compat.spec import LayerSpec, Routing
from fi_compat.tensors import Batch, ExpertTensors, hidden_size, is_capturing, on_device
from fi_compat.versions import library
from fi_compat.versions.trtllm.kernels import EMULATED, Kernel, has_known_output

Result = Tensor | list[Tensor]

# These hold something for each token, so the batch must reach FlashInfer as it is.
_BY_TOKEN = frozenset({"gemm1_lora_delta", "per_token_scale", "fc2_input_out", "routing_metadata"})
_ROUTED_HERE = EMULATED | {shared_experts.OPTION}
"""The options that we can honour on every backend, by routing here."""


def chosen_backend() -> str:
    return variables.backend()


def call(
    settings: tuple[Any, ...],
    given: Given,
    inputs: Inputs,
    output: Tensor | None,
    hints: Arguments,
    options: Arguments | None,
) -> Result:
    """`settings` has the fields of `Settings`, since a plain tuple costs less time.

    A call with other settings, or another outline of its tensors, is another layer, and is checked
    as one. `options` are the extras that the caller has set.
    """
    (tensors, outline), arithmetic = given, PLAIN
    if options and (own := known_options.taken_into_layer(settings, tensors, inputs, options)):
        settings, tensors, arithmetic, options = own
    x, x_scale, logits, weights = inputs[0], inputs[1], inputs[2], tensors.first.values
    names = frozenset(options) if options else None
    # Members of different enums compare equal by number, so their types are part of the key.
    key = (settings, type(settings[9]), outline, names, arithmetic)
    layer: CachedLayer
    for known, layer in cache.by_address.get(weights.data_ptr(), ()):  # noqa: B007
        if known == key:
            break
    else:
        layer = _new_layer(Settings(*settings), arithmetic, tensors, x, names or frozenset())
        cache.keep(weights, key, layer)
    if layer.shortcut is not None and logits is not None:
        result = layer.shortcut(tensors, x, x_scale, logits, output, hints)
        if result is not None:
            return result
    batch = layer.checker.checked(tensors, output, *inputs)
    return layer.run(tensors, batch, output, hints, options)


def call_by_name(
    kernel: Kernel, named: Arguments, given: Given, options: Arguments | None
) -> Result:
    """`call`, from all of a function's arguments, for a kernel that has one layout."""
    x, x_scale = named["hidden_states"], named.get("hidden_states_scale")
    if "topk_ids" in named:
        inputs: Inputs = x, x_scale, None, *unpack_choice(named["topk_ids"])
    else:
        inputs = x, x_scale, named["routing_logits"]
    workspace, tile = named["workspace_buffer"], named.get("tile_tokens_dim")
    hints = hints_of(named["enable_pdl"], named["tune_max_num_tokens"], workspace, tile)
    settings = arguments.settings_of(kernel, named)
    return call(settings, given, inputs, named.get("output"), hints, options)


def _new_layer(
    settings: Settings,
    arithmetic: Arithmetic,
    tensors: ExpertTensors,
    x: Tensor,
    options: frozenset[str],
) -> "CachedLayer":
    if checks.tensor("hidden_states", x, input_types(settings.kernel)).ndim != 2:
        raise checks.wrong_shape("hidden_states", x, "[tokens, hidden]")
    spec = describe.layer_spec(settings, arithmetic, tensors, hidden_size(x), options)
    return CachedLayer(spec, tensors)


class CachedLayer:
    """An ordinary layer's executor, and the handling of FlashInfer's options around it."""

    def __init__(self, spec: LayerSpec, tensors: ExpertTensors) -> None:
        self.spec, self.checker = spec, BatchChecker(spec, tensors.device)
        self._external_router = ExternalRouter(spec, tensors.device)
        self._stand_in: CachedLayer | None = None
        self._slow_calls = 0
        self.shortcut: Shortcut | None = None
        # Captured graphs read the constants of the executor that they were captured with.
        self._executors: dict[tuple[str | None, str | None], Executor] = {}
        self._plan(self._used(tensors))
        if library.originals and self.executor and (unchecked := spec.options - EMULATED):
            warn_once(
                f"{', '.join(sorted(unchecked))} is passed on to FlashInfer unchecked. The routing "
                "workarounds apply, but the self-check lacks that arithmetic."
            )

    def expire(self) -> None:
        self._is_expired, self.shortcut = True, None
        if self._stand_in is not None:
            self._stand_in.expire()

    def _plan(self, tensors: ExpertTensors) -> None:
        executor = _bound(self.spec, tensors)
        if executor is not None:
            way = executor.choice.backend, executor.choice.routing
            executor = self._executors.setdefault(way, executor)
        self.executor, self._is_expired = executor, False
        self.shortcut = executor.runner.shortcut if executor else None

    def _is_due(self) -> bool:
        """Planning may find nothing better, so slow calls bring it on ever more rarely."""
        if self.executor is not None and self.executor.runner.has_met_slow_values():
            self._slow_calls += 1
            self._is_expired |= self._slow_calls.bit_count() == 1
        return self._is_expired

    def _used(self, tensors: ExpertTensors) -> ExpertTensors:
        is_ignored = tensors.router_bias is not None and not self.spec.routing.bias
        return tensors._replace(router_bias=None) if is_ignored else tensors

    def run(
        self,
        tensors: ExpertTensors,
        batch: Batch,
        output: Tensor | None,
        hints: Arguments,
        options: Arguments | None,
    ) -> Result:
        tensors, tokens = self._used(tensors), len(batch.x)
        if self._is_due() and not is_capturing(tensors.device):
            self._plan(tensors)
        executor = self.executor
        if not options:
            assert executor is not None
            return executor.launch(tensors, batch, output, hints)
        fits = executor is not None and executor.runner.takes_unaltered(batch)
        if executor is None or not (fits or EMULATED.isdisjoint(options)):
            return self._emulate(tensors, batch, output, hints, options)
        if not tokens:
            return (
                batch.new_output()[:, : options.get("valid_hidden_size")]
                if output is None
                else output
            )
        has_usual_result = has_known_output(self.spec)
        if not (fits or (has_usual_result and _BY_TOKEN.isdisjoint(options))):
            raise UnsupportedError(
                f"{tokens} tokens are more than one FlashInfer call can take, and a call with "
                f"{', '.join(options)} cannot be split here. Pass a shorter batch."
            )
        extra, finalize = hints | in_this_build(options, self.spec), "do_finalize" not in options
        if finalize and has_usual_result and "gemm1_lora_delta" not in options:
            return executor.launch(tensors, batch, output, extra)

        target = output if finalize and output is not None and is_writable(output, batch) else None
        with on_device(executor.device):
            result = executor.runner.unaltered(tensors, batch.detached(), target, extra)
        if not finalize:
            return list(result)
        first, *rest = result if isinstance(result, Sequence) else [result]
        if output is not None and first is not output:
            first = output.detach().copy_(first)
        return [first, *rest] if "gemm1_lora_delta" in options and rest else first

    def _emulate(
        self,
        tensors: ExpertTensors,
        batch: Batch,
        output: Tensor | None,
        hints: Arguments,
        options: Arguments,
    ) -> Result:
        """Route here, so that the choice can be reported, and run the experts pre-routed."""
        spec, finalize = self.spec, "do_finalize" not in options
        rest = {name: value for name, value in options.items() if name not in _ROUTED_HERE}
        if shared_experts.OPTION in options:
            spec = shared_experts.as_routed(spec, options[shared_experts.OPTION], tensors)
        stand_in = self._stand_in
        if stand_in is None:
            if not finalize and not (has_known_output(spec) and _BY_TOKEN.isdisjoint(rest)):
                raise UnsupportedError(
                    f"do_finalize=False cannot be emulated together with {', '.join(rest)}. "
                    "Upgrade FlashInfer, or finalize."
                )
            if spec is not self.spec:
                describe.check_weights(spec, tensors)
            top_k, on_input = spec.routing.top_k, spec.routing.weight_on_input
            routing = Routing("custom", top_k if finalize else 1, weight_on_input=on_input)
            pre_routed = dataclasses.replace(spec, routing=routing, options=frozenset(rest))
            stand_in = CachedLayer(pre_routed, tensors)
            if not is_capturing(tensors.device):
                self._stand_in = stand_in

        batch = batch.detached()
        if batch.logits is None:
            weights, ids = batch.choice(self.spec, None)
        else:
            weights, ids = self._external_router(tensors, batch.logits)
        if (replay := options.get("routing_replay_out")) is not None:
            emulation.write_replay(replay, ids)
        if spec is not self.spec:
            routed = self.spec.num_experts
            weights, ids = shared_experts.chosen_too(weights, ids, routed, spec.num_experts)
        if finalize:
            return stand_in.run(tensors, Batch(*batch[:2], None, ids, weights), output, hints, rest)
        by_choice = emulation.row_per_choice(spec, batch, ids, weights)
        rows = stand_in.run(tensors, by_choice, None, hints, rest)
        assert isinstance(rows, Tensor)
        return emulation.unfinalized(spec, batch, ids, weights, rows)


def _bound(spec: LayerSpec, tensors: ExpertTensors) -> Executor | None:
    """Return None where nothing takes the layer's options, and they can be emulated."""
    backend, routing = variables.backend(), variables.routing(spec.routing.score == "custom")
    asked = spec, backend, routing, tensors.device
    if library.originals and asked in cache.refusals:
        raise UnsupportedError(cache.refusals[asked])
    try:
        return binding.bind(spec, tensors, backend, routing, None).executor
    except UnsupportedError as refusal:
        can_route = spec.routing.score != "custom"
        ours = _ROUTED_HERE if can_route else EMULATED
        if not ours.isdisjoint(spec.options) and routing != "native":
            return None
        if not isinstance(refusal, WrongIfDirect):
            cache.refusals[asked] = str(refusal)
        raise
