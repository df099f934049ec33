"""Stands between FlashInfer's autotuner and its launcher, for the length of one of our calls.

Every tactic passes here: each that is tried in tuning, the one that was tuned or read from a file,
and the launcher's default. Calls that do not come through us are left alone.
"""

import contextlib
import copy
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from fi_compat.errors import UnsupportedError
from fi_compat.spec import parts
from fi_compat.versions import library
from fi_compat.versions.trtllm import route_map
from fi_compat.versions.trtllm.tiles import TileRule, Work

Result = TypeVar("Result")
Inputs = Sequence[Tensor | None]
"""The output comes first, and the logits second."""
Tactic = Sequence[int] | int
"""A tile size and the number of a pair of kernels, or `_DEFAULT`."""

_DEFAULT = -1
_MOST_STAND_INS = 32
"""Of the tactics tuned where no usual tile size is allowed. Those batches are long and slow."""


class _Runner(Protocol):
    top_k: int
    num_local_experts: int
    hidden_size: int
    intermediate_size: int
    weight_layout: int

    def get_valid_tactics(self, inputs: Inputs, profile: object) -> Sequence[Sequence[int]]: ...


class _Current(threading.local):
    guard: "Guard | None" = None
    experts = 0
    mode: contextlib.AbstractContextManager[object] | None = None


_current = _Current()


class Guard:
    """Keeps one layer's calls to the tile sizes of `rule`, and lengthens their route map."""

    def __init__(self, rule: TileRule, lengthens_map: bool) -> None:
        self._rule, self._lengthens_map = rule, lengthens_map
        self._stand_ins: dict[int, list[Sequence[int]]] = {}
        self._tuners = type(library.tuner())

    def run(self, experts: int, call: Callable[[], Result]) -> Result:
        """`experts` is the call's num_experts."""
        tuner = self._tuners.get()  # type: ignore[attr-defined]
        if "choose_one" not in vars(tuner):
            vars(tuner)["choose_one"] = functools.partial(_choose_one, tuner)
        _current.guard, _current.experts = self, experts
        try:
            return call()
        finally:
            _current.guard = None
            if _current.mode is not None:
                mode, _current.mode = _current.mode, None
                mode.__exit__(None, None, None)

    def vetted(self, runner: _Runner, inputs: Inputs, tactic: Tactic) -> tuple[Tactic, bool]:
        """Return the tactic to launch, and whether its route map needs the spare element."""
        work = _work(runner, inputs)
        tiles: Sequence[int]
        if isinstance(tactic, int) or _DEFAULT in (tactic[0], tactic[1]):
            tiles, is_allowed = work.default_tiles(), self._rule.allows_default(work)
        else:
            tiles, is_allowed = (tactic[0],), self._rule.allows(tactic[0])
        if not is_allowed:
            if self._rule.allows_default(work):
                return self.vetted(runner, inputs, _DEFAULT)
            tactic = self._standing_in(runner, inputs)[0]
            tiles = (tactic[0],)
        return tactic, self._lengthens_map and route_map.may_end_a_page(work, tiles)

    def offered(
        self, runner: _Runner, inputs: Inputs, tactics: Sequence[Sequence[int]]
    ) -> list[Tactic]:
        """What the tuner may try of `tactics`."""
        allowed: list[Tactic] = [each for each in tactics if self._rule.allows(each[0])]
        if len(allowed) == len(tactics):
            return allowed
        if self._rule.allows_default(_work(runner, inputs)):
            return [*allowed, _DEFAULT]
        return allowed or [*self._standing_in(runner, inputs)]

    def _standing_in(self, runner: _Runner, inputs: Inputs) -> list[Sequence[int]]:
        """Tactics of the widest allowed tile, which FlashInfer lists for a batch that suits it."""
        if runner.num_local_experts not in self._stand_ins:
            wanted = min(self._rule.widest, 128)
            tokens = max(1, wanted * runner.num_local_experts // runner.top_k)
            rows = torch.empty((tokens, 0), device="meta")
            sized = [rows, rows, *(None if each is None else rows for each in inputs[2:])]
            listed = _listed(runner, sized)
            tiles = [each[0] for each in listed if self._rule.allows(each[0]) and each[0] <= wanted]
            if not tiles:
                raise UnsupportedError(
                    "This FlashInfer has only kernels that are reported to hang for a layer of "
                    f"{runner.hidden_size} x {runner.intermediate_size}. Upgrade it, or use the "
                    "triton backend."
                )
            widest = max(tiles)
            found = [[widest, each[1]] for each in listed if each[0] == widest]
            self._stand_ins[runner.num_local_experts] = [
                *found[:: parts(len(found), _MOST_STAND_INS)]
            ]
        return self._stand_ins[runner.num_local_experts]


def _listed(runner: _Runner, inputs: Inputs) -> Sequence[Sequence[int]]:
    plain = copy.copy(runner)
    plain.__class__ = getattr(runner, "unguarded", type(runner))
    if listed := plain.get_valid_tactics(inputs, None):
        return listed
    plain.weight_layout = 0  # block-major-not-tuned. Both layouts number their kernels alike.
    return plain.get_valid_tactics(inputs, None)


def _work(runner: _Runner, inputs: Inputs) -> Work:
    output, shared = inputs[0], getattr(runner, "num_fused_shared_experts", 0) or 0
    assert output is not None
    return Work(
        output.shape[0] * (runner.top_k + shared),
        _current.experts + shared,
        runner.num_local_experts + shared,
        min(runner.hidden_size, runner.intermediate_size),
    )


def _choose_one(
    tuner: Any,
    custom_op: str,
    runners: Sequence[_Runner],
    tuning_config: object,
    inputs: Inputs,
    **options: object,
) -> tuple[_Runner, Tactic]:
    guard = _current.guard if custom_op.startswith("flashinfer::trtllm_") else None
    if guard is not None and tuner.is_tuning_mode:
        for each in runners:
            each.__class__ = _guarded(getattr(each, "unguarded", type(each)))
    runner, tactic = type(tuner).choose_one(
        tuner, custom_op, runners, tuning_config, inputs, **options
    )
    if guard is not None:
        tactic, needs_spare = guard.vetted(runner, inputs, tactic)
        if needs_spare and _current.mode is None:  # The launcher is called next.
            _current.mode = route_map.lengthened()
            _current.mode.__enter__()
    return runner, tactic


@functools.cache
def _guarded(base: Any) -> Any:
    """A runner for tuning. It keeps its name and fields, by which the tuner files its results."""

    def get_valid_tactics(self: _Runner, inputs: Inputs, profile: object) -> Sequence[Tactic]:
        tactics: Sequence[Sequence[int]] = base.get_valid_tactics(self, inputs, profile)
        return _current.guard.offered(self, inputs, tactics) if _current.guard else tactics

    @functools.wraps(base.forward)
    def forward(self: _Runner, inputs: Inputs, tactic: Tactic = _DEFAULT, **rest: object) -> object:
        needs_spare = False
        if _current.guard is not None:
            tactic, needs_spare = _current.guard.vetted(self, inputs, tactic)
        with route_map.lengthened(needs_spare):
            return base.forward(self, inputs, tactic, **rest)

    members: Mapping[str, object] = {
        "get_valid_tactics": get_valid_tactics,
        "forward": forward,
        "unguarded": base,
        "__module__": base.__module__,
        "__qualname__": base.__qualname__,
    }
    return type(base)(base.__name__, (base,), dict(members))
