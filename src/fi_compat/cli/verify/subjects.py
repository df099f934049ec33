"""What is being verified: one of fi_compat's backends, or the direct call to FlashInfer."""

import dataclasses
import sys
from typing import NamedTuple

from torch import Tensor

from fi_compat import plan
from fi_compat.backends import variables
from fi_compat.backends.base import Runner, ids
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.registry import BACKENDS
from fi_compat.backends.trtllm import packing, support
from fi_compat.backends.trtllm.runner import TrtllmRunner
from fi_compat.cli import drop_in
from fi_compat.cli.verify.calling import Call
from fi_compat.cli.verify.engine_call import EngineCall, OnRoundedInput
from fi_compat.cli.verify.messages import DIRECT, DROP_IN, Machine, Task
from fi_compat.fused_moe.cache import executors_of
from fi_compat.layer import Layer, fp8_moe, self_check
from fi_compat.layer.preparation import bind_weights
from fi_compat.routers import Router
from fi_compat.spec import LayerSpec
from fi_compat.spec.layer import NO_HINTS, Hints
from fi_compat.tensors import Batch, ExpertTensors
from fi_compat.versions.trtllm import defect
from fi_compat.versions.trtllm.call_setup import Recipe
from fi_compat.versions.trtllm.defects import affecting
from fi_compat.versions.trtllm.remedies import Action
from fi_compat.weights import Weights


class Subject(NamedTuple):
    call: Call
    reference: ReferenceRunner
    bias: Tensor | None
    """The tensor that `call` reads the router's bias from."""
    left_in_place: list[str]
    runner: Runner
    caveats: tuple[str, ...] = ()
    chosen: tuple[str, str] | None = None


def objections(machine: Machine, task: Task, spec: LayerSpec) -> tuple[str, ...]:
    if task.backend == DROP_IN:
        return _drop_in_objections(machine, spec)
    if task.backend != DIRECT:
        rejected = plan.choose(*machine, spec, task.backend, _asked_for(task)).rejected
        own = (each for each in rejected if each.routing == task.routing)
        return tuple(text for each in own for text in each.objections)
    if unfit := tuple(support.machine_objections(*machine)):
        return unfit
    if support.plain_setup(machine.build, spec) is None:
        return ("this build has no kernel for these weights, or no method for this router",)
    return ()


def _asked_for(task: Task) -> str:
    """FlashInfer's routing is verified as the default uses it, unless the user has named it."""
    return "auto" if task.routing == "native" and not task.is_named else task.routing


def _drop_in_objections(machine: Machine, spec: LayerSpec) -> tuple[str, ...]:
    """Raises what the call would, where no backend takes it. That is a failure of its row."""
    layer = drop_in.layer_of(spec)
    if layer is None:
        return ("FlashInfer's signatures cannot express this layer",)
    way = variables.backend(), variables.routing(layer.routing.score == "custom")
    chosen = plan.choose(*machine, layer, *way)
    if chosen.backend is None:
        raise plan.refusal(chosen, *machine, layer)
    return ("it would run on the reference",) * BACKENDS[chosen.backend].is_reference


def through_drop_in(task: Task, spec: LayerSpec, stored: ExpertTensors, first: Batch) -> Subject:
    """As an engine gets it, so the first call plans, self-checks, and may fall back."""
    call = EngineCall(spec, stored, max(*task.tokens, NO_HINTS.longest_batch))
    call(first)
    (executor,) = executors_of(call.tensors.first.values)
    choice, like = executor.choice, self_check.reference_for(executor)
    assert choice.backend is not None
    assert choice.routing is not None
    kind = OnRoundedInput if spec.static_scales else ReferenceRunner
    return Subject(
        call,
        kind(spec, like.rounds, like.native),
        call.tensors.router_bias,
        ids(choice.assessment.caveats),
        executor.runner,
        choice.caveats,
        (choice.backend, choice.routing),
    )


def backend(task: Task, weights: Weights, router: Router) -> Subject:
    """As `fp8_moe` runs it, but without the self-check, which would hide the numbers."""
    hints = Hints(tune_max_num_tokens=max(*task.tokens, NO_HINTS.longest_batch))
    bound = bind_weights(weights, router, task.backend, _asked_for(task), False, hints)
    layer = Layer(bound, router)
    return Subject(
        lambda batch: fp8_moe(
            batch.x,
            layer,
            router_logits=batch.logits,
            topk_ids=batch.ids,
            topk_weights=batch.weights,
        ),
        self_check.reference_for(bound.executor),
        bound.tensors.router_bias,
        ids(bound.executor.choice.assessment.caveats),
        bound.executor.runner,
        layer.plan.caveats,
    )


def direct(machine: Machine, spec: LayerSpec, stored: ExpertTensors) -> Subject:
    """Meet the demands that the build makes of types and layouts, and apply no remedy."""
    setup = support.plain_setup(machine.build, spec)
    assert setup is not None
    logits = "fp32" if setup.logits == "bf16-in-fp32" else setup.logits
    setup = dataclasses.replace(setup, logits=logits, max_tokens=sys.maxsize)
    runner = TrtllmRunner(machine.build, spec, Recipe(setup, None), stored.device)
    loaded, rounds = packing.repack(stored, spec, setup), setup.kernel.format.calibrated
    reference = ReferenceRunner(spec, rounds, native=rounds)
    bias = None if stored.router_bias is None else stored.router_bias.clone()
    loaded = loaded._replace(router_bias=bias)
    known = affecting(defect.Call(machine.build, spec, setup), Action.OUTSIDE_UNLESS_NAMED)
    return Subject(
        lambda batch: runner(loaded, batch, None),
        reference,
        bias,
        [*(each.id for each in known), *["logits-rounded"] * setup.rounds_logits],
        runner,
    )
