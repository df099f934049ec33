"""What is being verified: one of fi_compat's backends, or the direct call to FlashInfer."""

import dataclasses
import sys
from typing import NamedTuple

from torch import Tensor

from fi_compat import plan
from fi_compat.backends.base import Runner, ids
from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.tensors import ExpertTensors
from fi_compat.backends.trtllm import packing, support
from fi_compat.backends.trtllm.runner import TrtllmRunner
from fi_compat.cli.verify.calling import Call
from fi_compat.cli.verify.messages import DIRECT, Machine, Task
from fi_compat.layer import Layer, fp8_moe, self_check
from fi_compat.layer.preparation import bind_weights
from fi_compat.routers import Router
from fi_compat.spec import LayerSpec
from fi_compat.spec.layer import NO_HINTS, Hints
from fi_compat.versions import defect
from fi_compat.versions.call_setup import Recipe
from fi_compat.versions.defects import affecting
from fi_compat.versions.remedies import Action
from fi_compat.weights import Weights


class Subject(NamedTuple):
    call: Call
    reference: ReferenceRunner
    bias: Tensor | None
    """The tensor that `call` reads the router's bias from."""
    left_in_place: list[str]
    runner: Runner
    caveats: tuple[str, ...] = ()


def objections(machine: Machine, task: Task, spec: LayerSpec) -> tuple[str, ...]:
    if task.backend != DIRECT:
        rejected = plan.choose(*machine, spec, task.backend, task.routing).rejected
        return tuple(text for each in rejected for text in each.objections)
    if unfit := tuple(support.machine_objections(*machine)):
        return unfit
    if support.plain_setup(machine.build, spec) is None:
        return ("this build has no kernel for these weights, or no method for this router",)
    return ()


def backend(task: Task, weights: Weights, router: Router) -> Subject:
    """As `fp8_moe` runs it, but without the self-check, which would hide the numbers."""
    hints = Hints(tune_max_num_tokens=max(*task.tokens, NO_HINTS.longest_batch))
    bound = bind_weights(weights, router, task.backend, task.routing, False, hints)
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
        ids(bound.executor.choice.assessment.warnings),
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
    known = affecting(defect.Call(machine.build, spec, setup), Action.PREFER_OUTSIDE)
    return Subject(
        lambda batch: runner(loaded, batch, None),
        reference,
        bias,
        [each.id for each in known],
        runner,
    )
