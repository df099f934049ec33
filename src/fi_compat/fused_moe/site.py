"""A call site: one layer's drop-in calls, planned on first sight and then only launched.

A site keeps no tensor of the caller's, so weights that are updated in place are read afresh.
"""

import dataclasses
import os
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fi_compat import binding, checks, features
from fi_compat.backends.pack import Batch, Pack, Runner, hidden_size
from fi_compat.backends.reference import chosen
from fi_compat.backends.trtllm import packing
from fi_compat.backends.trtllm.runner import TrtllmRunner
from fi_compat.errors import UnsupportedError, WrongIfDirect, warn_once
from fi_compat.fused_moe import describe, emulation
from fi_compat.fused_moe.arguments import Arguments
from fi_compat.fused_moe.describe import Settings
from fi_compat.fused_moe.extras import in_this_build
from fi_compat.spec import BLOCK, LayerSpec, Routing
from fi_compat.versions import library

Result = Tensor | list[Tensor]

_EMULATED = frozenset({"do_finalize", "routing_replay_out"})
# These hold something for each token, so the batch must reach FlashInfer as it is.
_BY_TOKEN = frozenset({"gemm1_lora_delta", "per_token_scale", "fc2_input_out", "routing_metadata"})
_FP4 = (torch.uint8,)
_FP32, _BF16 = (torch.float32,), (torch.bfloat16,)
_NO_OPTIONS: frozenset[str] = frozenset()
# By the weights' address. Comparing the rest of a key costs less than hashing it.
_sites: dict[int, list[tuple[object, "Site"]]] = {}
# Under rebind() a refused layer is called again and again, and must not be planned each time.
_passed_on: dict[object, str] = {}


def chosen_backend() -> str:
    return os.environ.get("FI_COMPAT_BACKEND", "auto")


def call(
    settings: tuple[Any, ...],
    pack: Pack,
    inputs: Batch | tuple[Tensor, Tensor, Tensor],
    output: Tensor | None,
    hints: Arguments,
    options: Arguments | None,
) -> Result:
    """`settings` and `inputs` have the fields of `Settings` and `Batch`, as tuples cost less time.

    `options` are the extras that the caller has set.
    """
    w1, x, x_scale, logits = pack.w1, inputs[0], inputs[1], inputs[2]
    names = frozenset(options) if options else _NO_OPTIONS
    # Members of different enums compare equal by number, so their types are part of the key.
    key = (settings, type(settings[9]), w1.shape, pack.bias is None, names)
    for known, site in _sites.get(w1.data_ptr(), ()):  # noqa: B007
        if known == key:
            break
    else:
        checks.tensor("hidden_states", x, _FP4 if settings[-1] == "nvfp4" else checks.FP8)
        if x.ndim != 2:
            raise checks.wrong_shape("hidden_states", x, "[tokens, hidden]")
        spec = describe.layer_spec(Settings(*settings), pack, hidden_size(x), names)
        site = Site(spec, pack)
        # A site made during graph capture is unchecked, and its constants are not yet filled.
        if not binding.is_capturing(w1.device):
            _sites.setdefault(w1.data_ptr(), []).append((key, site))
            weakref.finalize(w1.untyped_storage(), _sites.pop, w1.data_ptr(), None)
    if site.one_of_several and torch.cuda.current_device() != site.device.index:
        with torch.cuda.device(site.device):
            return call(settings, pack, inputs, output, hints, options)
    if site.shortcut is not None and x_scale is not None and logits is not None:
        result = site.shortcut.run(pack, x, x_scale, logits, output, hints)
        if result is not None:
            return result
    batch = Batch(*inputs)
    site.check(pack, batch, output)
    return site.run(pack, batch, output, hints, options)


def _shapes(pack: Pack) -> list[object]:
    return [each is not None and (each.shape, each.dtype) for each in pack]


class Site:
    def __init__(self, spec: LayerSpec, pack: Pack) -> None:
        self.device = device = pack.w1.device
        self.one_of_several = device.type == "cuda" and torch.cuda.device_count() > 1
        self._known = describe.has_known_output(spec)
        backend = chosen_backend()
        asked = spec, backend, device
        if library.originals and asked in _passed_on:
            raise UnsupportedError(_passed_on[asked])
        if (
            describe.has_known_shapes(spec)
            and spec.format == "block"
            and not binding.is_capturing(device)
        ):
            can_suffer = features.probe().markers.get("zero-block-nan", False)
            spec = dataclasses.replace(
                spec,
                dead_blocks=can_suffer and bool(packing.dead_blocks(pack, spec).any()),
                tiny_scales=packing.has_tiny_scales(pack),
            )
        if spec.routing.bias:
            large = binding.is_capturing(device) or packing.has_large_bias(pack)
            spec = dataclasses.replace(spec, large_bias=large)
        self._spec = spec
        self._stand_in: Site | None = None
        self._runner: Runner | None = None
        self._max_tokens = 0
        self._shapes = _shapes(pack)
        try:
            plan, self._runner, _ = binding.bind(spec, self._used(pack), backend, "auto", None)
            self._max_tokens = plan._recipe.from_logits.max_tokens if plan._recipe else 0
        except UnsupportedError as refusal:
            if _EMULATED.isdisjoint(spec.options):
                if not isinstance(refusal, WrongIfDirect):
                    _passed_on[asked] = str(refusal)
                raise
        if library.originals and self._runner and (unchecked := spec.options - binding.CHECKABLE):
            warn_once(
                f"{', '.join(sorted(unchecked))} is passed on to FlashInfer unchecked. The routing "
                "workarounds apply, but the self-check lacks that arithmetic."
            )
        self.shortcut = self._runner.shortcut if isinstance(self._runner, TrtllmRunner) else None

    def _used(self, pack: Pack) -> Pack:
        return pack if pack.bias is None or self._spec.routing.bias else pack._replace(bias=None)

    def check(self, pack: Pack, batch: Batch, output: Tensor | None) -> None:
        spec, device, x = self._spec, self.device, batch.x
        if _shapes(pack) != self._shapes:
            describe.check_tensors(spec, pack)
        dtypes, width = (
            (_FP4, spec.hidden // 2) if spec.format == "nvfp4" else (checks.FP8, spec.hidden)
        )
        shape = checks.tensor("hidden_states", x, dtypes, device=device).shape
        if len(shape) != 2 or shape[1] != width:
            raise checks.wrong_shape("hidden_states", x, f"[tokens, {width}]")
        tokens = shape[0]
        if spec.routing.score == "custom":
            wanted, ids = (tokens, spec.routing.top_k), (torch.int16, *checks.INTEGERS)
            checks.tensor("topk_ids", batch.ids, ids, wanted, "[tokens, top_k]", device)
            checks.tensor("topk_ids[1]", batch.weights, checks.FLOATS, wanted, "the same", device)
        else:
            wanted, meaning = (tokens, spec.num_experts), "[tokens, num_experts]"
            checks.tensor("routing_logits", batch.logits, checks.FLOATS, wanted, meaning, device)
        if spec.format == "block" and "fp8_quantization_type" not in spec.options:
            wanted, meaning = (spec.hidden // BLOCK, tokens), "[hidden / 128, tokens]"
            checks.tensor("hidden_states_scale", batch.x_scale, _FP32, wanted, meaning, device)
        if output is not None and self._known and "do_finalize" not in spec.options:
            wanted = tokens, spec.hidden
            checks.tensor("output", output, _BF16, wanted, "[tokens, hidden]", device)

    def run(
        self,
        pack: Pack,
        batch: Batch,
        output: Tensor | None,
        hints: Arguments,
        options: Arguments | None,
    ) -> Result:
        if output is not None and not (output.is_contiguous() and output.data_ptr() % 16 == 0):
            result = self.run(pack, batch, None, hints, options)
            return output.copy_(result) if isinstance(result, Tensor) else result
        pack = self._used(pack)
        if options:
            return self._with_options(pack, batch, output, hints, options)
        if not batch.x.shape[0]:
            return batch.new_output() if output is None else output
        runner = self._runner
        assert runner is not None
        if isinstance(runner, TrtllmRunner):
            return runner(pack, batch, output, hints)
        return runner(pack, batch, output)

    def _with_options(
        self, pack: Pack, batch: Batch, output: Tensor | None, hints: Arguments, options: Arguments
    ) -> Result:
        tokens, finalize = len(batch.x), "do_finalize" not in options
        if not 0 < tokens <= self._max_tokens:
            if not _EMULATED.isdisjoint(options):
                return self._emulate(pack, batch, output, hints, options)
            if not tokens and output is not None:
                return output
            if not tokens:
                return batch.new_output()[:, : options.get("valid_hidden_size")]
            if not (self._known and _BY_TOKEN.isdisjoint(options)):
                raise UnsupportedError(
                    f"{tokens} tokens are more than one FlashInfer call can take, and a call with "
                    f"{', '.join(options)} cannot be split here. Pass a shorter batch."
                )
        runner = self._runner
        assert isinstance(runner, TrtllmRunner)
        options = in_this_build(options, self._spec)
        if finalize and self._known and "gemm1_lora_delta" not in options:
            return runner(pack, batch, output, hints | options)
        result = runner.unaltered(pack, batch, output if finalize else None, hints | options)
        if isinstance(result, Sequence):
            if not finalize or "gemm1_lora_delta" in options:
                return list(result)
            result = result[0]
        return result if output is None or result is output else output.copy_(result)

    def _emulate(
        self, pack: Pack, batch: Batch, output: Tensor | None, hints: Arguments, options: Arguments
    ) -> Result:
        """Route here, so that the choice can be reported, and run the experts pre-routed."""
        spec, finalize = self._spec, "do_finalize" not in options
        top_k, rest = spec.routing.top_k, {k: v for k, v in options.items() if k not in _EMULATED}
        if self._stand_in is None or binding.is_capturing(self.device):
            if not finalize and not (self._known and _BY_TOKEN.isdisjoint(rest)):
                raise UnsupportedError(
                    f"do_finalize=False cannot be emulated together with {', '.join(rest)}. "
                    "Upgrade FlashInfer, or finalize."
                )
            on_input = spec.routing.weight_on_input
            routing = Routing("custom", top_k if finalize else 1, weight_on_input=on_input)
            stand_in = Site(
                dataclasses.replace(spec, routing=routing, options=frozenset(rest)), pack
            )
            if not binding.is_capturing(self.device):
                self._stand_in = stand_in
        else:
            stand_in = self._stand_in

        weights, ids = chosen(spec, pack, batch)
        if (replay := options.get("routing_replay_out")) is not None:
            emulation.write_replay(replay, ids)
        if finalize:
            return stand_in.run(pack, Batch(*batch[:2], None, ids, weights), output, hints, rest)
        rows = stand_in.run(
            pack, emulation.row_per_choice(spec, batch, ids, weights), None, hints, rest
        )
        assert isinstance(rows, Tensor)
        return emulation.unfinalized(spec, batch, ids, weights, rows)
