"""Whether, and how, one FlashInfer build can run one layer."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

import fi_compat.features
from fi_compat import versions
from fi_compat.backends.base import Assessment, Backend, Cost, Note, Review, Runner
from fi_compat.backends.trtllm import notes
from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.activations import GeGLU, ReLU2, SwiGLU, SwiGLUStep
from fi_compat.spec.gpus import Gpu
from fi_compat.versions.assumptions import holds
from fi_compat.versions.defect import Effect
from fi_compat.versions.trtllm import arithmetic, kernels, pre_routing, routing_methods, workarounds
from fi_compat.versions.trtllm.call_setup import CallSetup, Recipe
from fi_compat.versions.trtllm.defect import Call, Defect
from fi_compat.versions.trtllm.defects import affecting
from fi_compat.versions.trtllm.eras import era_of, reads_logits_as_known
from fi_compat.versions.trtllm.kernels import Kernel
from fi_compat.versions.trtllm.remedies import Action, Remedy

if TYPE_CHECKING:
    import torch

    from fi_compat.tensors import ExpertTensors


class _Way(NamedTuple):
    setup: CallSetup | None
    objections: list[str]
    avoided: list[Defect]
    """The defects among the objections."""


class TrtllmBackend(Backend):
    name = "trtllm"
    formats = tuple(kernels.KERNELS)
    activations = SwiGLU, SwiGLUStep, GeGLU, ReLU2
    routings = "native", "external"
    calls_flashinfer = True
    takes_options = True
    repacks = True

    def is_meant_for(self, gpu: Gpu | None) -> bool:
        return gpu is not None and gpu.capability[0] == 10

    def assess(
        self, features: Features, gpu: Gpu | None, spec: LayerSpec, routing: str
    ) -> Assessment:
        objections = tuple(machine_objections(features, gpu))
        if not features.parameters or spec.format not in self.formats:
            return Assessment(objections)
        if absent := tuple(kernels.absences(features, spec)):
            return Assessment(objections + absent)
        return _assess(features, gpu, spec, routing == "native", [*objections])

    def runner(self, assessment: Assessment, spec: LayerSpec, device: "torch.device") -> Runner:
        from fi_compat.backends.trtllm.runner import TrtllmRunner

        return TrtllmRunner(fi_compat.features.probe(), spec, recipe_of(assessment), device)

    def review(self, assessment: Assessment, spec: LayerSpec, tensors: "ExpertTensors") -> Review:
        from fi_compat.backends.trtllm import weight_scans

        setup = recipe_of(assessment).from_logits
        return weight_scans.review(Call(fi_compat.features.probe(), spec, setup), tensors)

    def suspect_experts(
        self, assessment: Assessment, spec: LayerSpec, tensors: "ExpertTensors"
    ) -> list[int]:
        from fi_compat.backends.trtllm import weight_scans

        setup = recipe_of(assessment).from_logits
        return weight_scans.with_tiny_scales(Call(fi_compat.features.probe(), spec, setup), tensors)

    def altered_by_load(
        self, assessment: Assessment, spec: LayerSpec, stored: "ExpertTensors"
    ) -> list[int]:
        from fi_compat.backends.trtllm import packing

        return packing.muted_experts(stored, spec, recipe_of(assessment).from_logits)

    def load(
        self, assessment: Assessment, spec: LayerSpec, stored: "ExpertTensors"
    ) -> "ExpertTensors":
        from fi_compat.backends.trtllm import packing

        return packing.repack(stored, spec, recipe_of(assessment).from_logits)

    def unload(
        self, assessment: Assessment, spec: LayerSpec, loaded: "ExpertTensors"
    ) -> "ExpertTensors":
        from fi_compat.backends.trtllm import packing

        return packing.unpack(loaded, spec, recipe_of(assessment).from_logits)


def recipe_of(assessment: Assessment) -> Recipe:
    assert isinstance(assessment.instructions, Recipe)
    return assessment.instructions


def _assess(
    features: Features, gpu: Gpu | None, spec: LayerSpec, native: bool, objections: list[str]
) -> Assessment:
    kernel, avoided = _kernel(features, spec)
    objections += _shapes(features, spec, kernel, avoided)
    objections += arithmetic.lacks(features, spec, kernel)
    inside = _native(features, spec, kernel)
    outside = _external(features, spec, kernel, external_router=True)
    pre_routed = _external(features, spec, kernel, external_router=False)
    way = inside if native else outside
    objections += way.objections
    if not (spec.options or (spec.drop_in and spec.terms)):  # Those may have only one way in.
        objections += [text for text in pre_routed.objections if text not in objections]
    if objections or way.setup is None:
        return Assessment(tuple(objections), wrong_if_direct=_is_wrong_if_direct(features, spec))

    call = Call(
        features, spec, workarounds.with_remedies(Call(features, spec, way.setup, gpu)), gpu
    )
    if call.setup.min_tokens > call.setup.max_tokens:
        return Assessment(("no batch is both long enough for the buffers and safe from a hang",))
    second = None
    if pre_routed.setup is not None and not pre_routed.objections:
        second = workarounds.with_remedies(call._replace(setup=pre_routed.setup))
    if native:
        return _with_native_routing(call, Recipe(call.setup, second), avoided)
    avoided += inside.avoided
    if inside.setup is not None:
        avoided += affecting(Call(features, spec, inside.setup), Action.OUTSIDE_UNLESS_NAMED)
    return _accepted(call, Recipe(call.setup, second), avoided)


def _with_native_routing(call: Call, recipe: Recipe, avoided: list[Defect]) -> Assessment:
    """FlashInfer routes by default only where that loses nothing, and by name wherever it can."""
    features, spec, setup, _ = call
    # The drop-in does without the options that it can emulate, so those stand in no way.
    bare = dataclasses.replace(spec, options=spec.options - kernels.EMULATED)
    ours, hindrances, _ = _external(features, bare, setup.kernel, external_router=True)
    staying = affecting(call, Action.OUTSIDE_UNLESS_NAMED)
    named = _accepted(call, recipe, avoided, notes.left_in_place(call, staying))
    if staying:
        is_wrong = any(each.effect is Effect.WRONG for each in staying)
        return Assessment(tuple(map(_objection, staying)), wrong_if_direct=is_wrong, if_named=named)
    if spec.routing.bias and ours is not None and ours.calls == 1 and not hindrances:
        return Assessment(("routing with a bias is ours by default",), if_named=named)
    if not setup.rounds_logits:
        return named
    wide = "; ".join(hindrances) or ours
    if isinstance(wide, CallSetup):
        wide = workarounds.with_remedies(call._replace(spec=bare, setup=wide))
    found = _accepted(call, dataclasses.replace(recipe, wide_logits=wide), avoided)
    return dataclasses.replace(found, if_named=named)


def _accepted(
    call: Call, recipe: Recipe, avoided: list[Defect], left_in_place: Iterable[Note] = ()
) -> Assessment:
    first, second = recipe.from_logits, recipe.pre_routed
    warnings = *notes.slowdowns(call), *left_in_place
    return Assessment(
        workarounds=tuple(notes.workarounds(call, recipe, avoided)),
        caveats=(*notes.caveats(call, recipe), *warnings),
        warnings=warnings,
        rounds_statically=first.kernel.format.calibrated,
        from_logits=Cost(first.calls, first.rows),
        pre_routed=None if second is None else Cost(second.calls, second.rows),
        instructions=recipe,
    )


def plain_setup(features: Features, spec: LayerSpec) -> CallSetup | None:
    """The call that a user would make: FlashInfer's routing, with no remedy and no limit minded.

    None where the build has no kernel for the weights, or no method for the router.
    """
    known = set(features.enums.get("RoutingMethodType", ()))
    method = next(
        (each for each in routing_methods.methods_for(spec.routing) if each in known), None
    )
    kernel = kernels.for_layer(spec)
    lacks = *kernels.absences(features, spec), *arithmetic.lacks(features, spec, kernel)
    if method is None or lacks:
        return None
    setup = _as_given(features, spec, kernel, method)
    return None if _unknown_arguments(features, spec, setup, ()) else setup


def _is_wrong_if_direct(features: Features, spec: LayerSpec) -> bool:
    """Would the plain call give a wrong result for ordinary input, and no error?"""
    setup = plain_setup(features, spec)
    if setup is None:
        return False
    actions = [Action.ROUTE_OUTSIDE, Action.AVOID_KERNEL]
    if spec.hidden % setup.kernel.depth(features):
        # Otherwise a mended defect may spare a direct call: that depends on its logits' type.
        actions.append(Action.MEND)
    defects = affecting(Call(features, spec, setup), *actions)
    return any(each.effect is Effect.WRONG and each.present_in(features) for each in defects)


def machine_objections(features: Features, gpu: Gpu | None) -> Iterator[str]:
    if gpu is None or gpu.capability[0] != 10:
        here = f"{gpu.name} is {gpu.architecture}" if gpu else "this is a CPU"
        yield f"FlashInfer's trtllm kernels need sm_100, sm_103 or sm_107; {here}"
    elif gpu.capability[1] > 3 and features.parameters and not holds(features, "sm107-module"):
        yield f"this build has no module for {gpu.architecture}; FlashInfer 0.6.16 is the first"
    if features.status == "missing":
        yield "FlashInfer is not installed; `fi-compat choose` prints the commands for that"
    elif features.status == "broken":
        yield f"the FlashInfer installation is broken: {' '.join(features.problems)}"
    elif versions.is_older(features):
        yield f"FlashInfer {features.version} is older than {versions.OLDEST}; upgrade it"


def _kernel(features: Features, spec: LayerSpec) -> tuple[Kernel, list[Defect]]:
    """Choose the kernel, and name the defects that rule out the format's own."""
    own = kernels.for_layer(spec)
    any_call = Call(features, spec, _as_given(features, spec, own, ""))
    defects = affecting(any_call, Action.AVOID_KERNEL)
    can_change = not spec.drop_in and any(d.remedy is Remedy.BLOCK_KERNEL for d in defects)
    return kernels.BLOCK_FP8 if can_change else own, defects


def _shapes(
    features: Features, spec: LayerSpec, kernel: Kernel, avoided: list[Defect]
) -> Iterator[str]:
    depth = kernel.depth(features)
    if spec.hidden % depth and (not kernel.row_scaled or spec.drop_in):
        way_out = "; fi_compat.prepare pads it" if kernel.row_scaled else ""
        yield f"the hidden size must be a multiple of {depth}, not {spec.hidden}{way_out}"
    yield from (_objection(each) for each in avoided if each.remedy is Remedy.OTHER_BACKEND)
    if not spec.drop_in:
        return
    # What follows could be mended by repacking the weights, which a drop-in call must not do.
    yield from (_objection(each) for each in avoided if each.remedy is Remedy.BLOCK_KERNEL)
    multiple = kernel.narrowest(features)
    if spec.intermediate % multiple:
        yield f"the intermediate size must be a multiple of {multiple}, not {spec.intermediate}"


def _as_given(features: Features, spec: LayerSpec, kernel: Kernel, method: str) -> CallSetup:
    era, top_k = era_of(features, kernel), spec.routing.top_k
    return CallSetup(
        "native",
        kernel,
        method,
        columns=spec.num_experts,
        top_k=top_k,
        choices=top_k,
        rows=1,
        slice_size=spec.local_experts,
        offset=spec.expert_offset,
        logits=era.logits_type(method),
        groups=era.groups(method, spec.routing),
        padded_hidden=workarounds.padded_hidden(features, spec, kernel),
    )


def _native(features: Features, spec: LayerSpec, kernel: Kernel) -> _Way:
    if spec.mapped:
        return _Way(None, ["FlashInfer's routing takes a range of experts, not a map"], [])
    if not reads_logits_as_known(features):
        return _Way(None, ["this build's source does not show how it reads logits"], [])
    objections: list[str] = []
    avoided: list[Defect] = []
    for method in routing_methods.methods_for(spec.routing):
        setup = _as_given(features, spec, kernel, method)
        found = [*routing_methods.objections(features, spec, kernel, method)]
        defects = affecting(Call(features, spec, setup), Action.ROUTE_OUTSIDE)
        if method not in features.limits:
            defects = []
        found += [*_signature(features, spec, setup), *map(_objection, defects)]
        if not found:
            return _Way(setup, [], [])
        objections += found
        avoided += [defect for defect in defects if defect not in avoided]
    unique = list(dict.fromkeys(objections))
    return _Way(None, unique or ["no FlashInfer routing method computes this router"], avoided)


def _external(features: Features, spec: LayerSpec, kernel: Kernel, external_router: bool) -> _Way:
    setup = pre_routing.cheapest(features, spec, kernel, external_router)
    if setup is None:
        return _Way(None, ["this build's source shows no safe way to take chosen experts"], [])
    setup = workarounds.with_remedies(Call(features, spec, setup))
    objections = [*_signature(features, spec, setup)]
    if setup.kind != "packed" or not setup.direct or spec.routing.weight_on_input:
        # Synthetic logits renumber the experts, and sums of calls mix per-call results.
        needs = "needs FlashInfer's routing, or its pre-routed function in one call"
        harmless = {"activation_type", *(kernels.BY_EXPERT if setup.calls == 1 else ())}
        objections += [f"{option} {needs}" for option in sorted(spec.options - harmless)]
    elif "routing_replay_out" in spec.options:
        objections.append("routing_replay_out is written only by FlashInfer's own routing")
    return _Way(setup, objections, [])


def _signature(features: Features, spec: LayerSpec, setup: CallSetup) -> Iterator[str]:
    name = setup.function
    if name not in features.parameters:
        yield f"this build has no {name}"
        return
    parameters, supplied = features.parameters[name], setup.kernel.supplied
    for option in _unknown_arguments(features, spec, setup, spec.options):
        yield f"this build's {name} has no {option}"
    for unknown in sorted(set(features.required[name]) - supplied):
        yield f"this build's {name} requires {unknown}, which is new to fi_compat"
    first = "routing_logits" if setup.kind == "packed" else "topk_ids"
    for gone in sorted(supplied - {first, "tile_tokens_dim", *parameters}):
        yield f"this build's {name} no longer takes {gone}"
    if setup.kind != "native" and setup.method not in features.enums.get("RoutingMethodType", {}):
        yield f"this build's source does not show {setup.method} routing"


def _unknown_arguments(
    features: Features, spec: LayerSpec, setup: CallSetup, options: Iterable[str]
) -> list[str]:
    parameters = features.parameters.get(setup.function, ())
    renamed = {"activation_type"} if "gated_act_type" in parameters else set()
    return sorted({*options, *arithmetic.arguments(spec)}.difference(parameters, renamed))


def _objection(defect: Defect) -> str:
    return f"{defect.id}: {defect.symptom}"
