"""What is being verified: one of fi_compat's backends, or the direct call to FlashInfer."""

import dataclasses
import sys
from typing import NamedTuple

from fi_compat import plan
from fi_compat.backends.trtllm import packing
from fi_compat.backends.trtllm.runner import TrtllmRunner
from fi_compat.cli.verify.calling import Call
from fi_compat.cli.verify.messages import DIRECT, Machine, Task
from fi_compat.layer import Layer, fp8_moe, prepare
from fi_compat.routers import Router
from fi_compat.spec import LayerSpec
from fi_compat.versions import assess
from fi_compat.versions.route import Recipe, Route
from fi_compat.weights import Weights


class Subject(NamedTuple):
    call: Call
    route: Route | None
    caveats: tuple[str, ...] = ()


def objections(machine: Machine, task: Task, spec: LayerSpec) -> tuple[str, ...]:
    if task.backend != DIRECT:
        rejected = plan.choose(*machine, spec, task.backend, task.routing).rejected
        return tuple(text for each in rejected for text in each.objections)
    if unfit := tuple(assess.machine_objections(*machine)):
        return unfit
    if assess.plain_route(machine.build, spec) is None:
        return ("this build has no kernel for these weights, or no method for this router",)
    return ()


def backend(task: Task, weights: Weights, router: Router) -> Subject:
    """Through the public calls, and without the self-check, which would hide the numbers."""
    layer = prepare(weights, router, task.backend, routing=task.routing, self_check=False)
    recipe = layer.plan._recipe
    return Subject(
        lambda batch: fp8_moe(
            batch.x,
            layer,
            router_logits=batch.logits,
            topk_ids=batch.ids,
            topk_weights=batch.weights,
        ),
        recipe.from_logits if recipe else None,
        layer.plan.caveats,
    )


def direct(machine: Machine, stored: Layer) -> Subject:
    """Meet the demands that the build makes of types and layouts, and apply no remedy."""
    spec, source = stored._spec, stored._pack
    route = assess.plain_route(machine.build, spec)
    assert route is not None
    logits = "fp32" if route.logits == "bf16-in-fp32" else route.logits
    route = dataclasses.replace(route, logits=logits, max_tokens=sys.maxsize)
    assert machine.gpu is not None
    recipe, fused = Recipe(route, None), machine.gpu.triton
    runner = TrtllmRunner(machine.build, spec, recipe, source.w1.device, fused)
    pack = packing.repack(source, spec, route)
    return Subject(lambda batch: runner(pack, batch, None), route)
