"""The process that touches the GPU. A fault ends only this one, and the command starts another."""

import gc
from collections.abc import Iterator
from multiprocessing.connection import Connection

import torch
from torch import Tensor

from fi_compat import features
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.registry import BACKENDS
from fi_compat.cli.verify import calling, subjects, trials
from fi_compat.cli.verify.layers import Layers
from fi_compat.cli.verify.messages import DIRECT, DROP_IN, End, Machine, Measure, Step, Task
from fi_compat.errors import InputError
from fi_compat.layer import self_check, validation
from fi_compat.spec import gpus, sharding

_LONGEST_DETAIL = 400
_TUNED = DIRECT, *(name for name, each in BACKENDS.items() if each.calls_flashinfer)


class _Share:
    """One rank's layer, its trials, and the reference's answers, which the backends all use."""

    def __init__(self, layers: Layers, task: Task) -> None:
        self.key = task.model, task.ranks
        self.weights, self.router = layers.of(task.model, task.ranks)
        self.spec = validation.spec_of(self.weights, self.router, mapped=False)
        stored = validation.experts_of(self.weights)
        self.stored = stored._replace(
            router_bias=validation.bias_of(self.router, self.spec, stored.device)
        )
        self.trials = [*trials.for_layer(self.spec, self.stored, task.tokens)]
        self._expected: dict[tuple[ReferenceRunner, int], Tensor] = {}

    def bias(self, trial: trials.Trial) -> Tensor | None:
        return self.stored.router_bias if trial.bias is None else trial.bias

    def expected(self, reference: ReferenceRunner, trial: trials.Trial) -> Tensor:
        key = reference, id(trial.pool)
        if key not in self._expected:
            stored = self.stored._replace(router_bias=self.bias(trial))
            self._expected[key] = reference(stored, trial.pool, None)
        return self._expected[key]


class _Worker:
    def __init__(self) -> None:
        on_gpu = torch.cuda.is_available()
        self._device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        self.machine = Machine(features.probe(), gpus.of_device(self._device))
        self._layers = Layers(self._device)
        self._share: _Share | None = None

    def answer(self, task: Task) -> Iterator[Step | Measure | End]:
        try:
            yield from self._attempt(task)
        except Exception as error:  # noqa: BLE001 (compilers and launchers raise all kinds)
            detail = f"{type(error).__name__}: {' '.join(str(error).split())}"[:_LONGEST_DETAIL]
            if isinstance(error, torch.cuda.OutOfMemoryError):
                detail = "the GPU ran out of memory; split the layer with --ep, or lower --tokens"
            yield End("crash" if self._has_faulted() else "error", (detail,))

    def _has_faulted(self) -> bool:
        try:
            torch.ones(1, device=self._device).item()
        except RuntimeError:
            return True
        return False

    def _attempt(self, task: Task) -> Iterator[Step | Measure | End]:
        spec = sharding.shard(task.model.spec, **vars(task.ranks))
        if objections := subjects.objections(self.machine, task, spec):
            yield End("unusable", objections)
            return
        yield Step("loading the weights")
        try:
            share = self._load(task)
        except InputError as error:
            yield End("bad input", (str(error),))
            return
        # A checkpoint's tensors, such as its static scales, can rule out more than its config.
        if objections := subjects.objections(self.machine, task, share.spec):
            yield End("unusable", objections)
            return
        yield Step("preparing")
        if task.backend == DIRECT:
            subject = subjects.direct(self.machine, share.spec, share.stored)
        elif task.backend == DROP_IN:
            first = share.trials[0].pool.take(share.trials[0].tokens[0])
            subject = subjects.through_drop_in(task, share.spec, share.stored, first)
        else:
            subject = subjects.backend(task, share.weights, share.router)
        tuned = task.autotune and (subject.chosen[0] if subject.chosen else task.backend) in _TUNED
        by_tile = [*trials.for_every_tile(subject.runner, share.trials, tuned)]
        chosen = [
            each for each in share.trials + by_tile if task.backend != DIRECT or each.is_plain
        ]
        if task.backend == DROP_IN:  # Its time would be mostly that of our plain quantiser.
            chosen = [
                each._replace(twist=None) if each.twist == "timed" else each for each in chosen
            ]
        if tuned:
            yield Step("autotuning")
            _tune(subject, chosen)
        yield from _measure(share, subject, chosen)

    def _load(self, task: Task) -> _Share:
        is_loaded = self._share is not None and self._share.key == (task.model, task.ranks)
        self._share = self._share if is_loaded else None
        if self._device.type == "cuda":  # A reference cycle may keep the last layer on the GPU.
            gc.collect()
        self._share = self._share or _Share(self._layers, task)
        return self._share


def _tune(subject: subjects.Subject, chosen: list[trials.Trial]) -> None:
    """As an engine does, with the longest batch: here one from logits, and one pre-routed."""
    by_length = sorted(chosen, key=lambda trial: trial.tokens.shape[1])
    with subject.runner.tuning():
        for trial in {each.pool.logits is None: each for each in by_length}.values():
            subject.call(trial.pool.take(trial.tokens[0]))


def _measure(
    share: _Share, subject: subjects.Subject, chosen: list[trials.Trial]
) -> Iterator[Step | Measure | End]:
    reference, allowed = subject.reference, share.spec.format.tolerance
    conclusive = False
    for trial in chosen:
        yield Step(trial.name)
        expected = share.expected(reference, trial)[trial.tokens.flatten()]
        if not expected.isfinite().all():
            yield End("error", ("the reference gives NaN or Inf with these weights",))
            return
        conclusive |= bool(expected.any())
        if subject.bias is not None and (bias := share.bias(trial)) is not None:
            subject.bias.copy_(bias)
        got, seconds = calling.outcome(subject.call, trial)
        overall, row = self_check.errors(got, expected)
        ok = row <= allowed[1] and overall <= allowed[0]
        defect = trial.defect if trial.defect in subject.left_in_place else None
        yield Measure(trial.name, trial.tokens.shape[1], overall, row, ok, seconds, defect)
    if conclusive:
        yield End("ran", subject.caveats, subject.chosen)
    else:
        yield End("error", ("the reference gives only zeros, so agreement shows nothing",))


def serve(descriptor: int) -> None:
    with Connection(descriptor) as pipe, torch.no_grad():
        worker = _Worker()
        pipe.send(worker.machine)
        while True:
            for message in worker.answer(pipe.recv()):
                pipe.send(message)
