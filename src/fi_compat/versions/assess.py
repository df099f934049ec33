"""Decides whether, and how, one FlashInfer build can run one layer."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from fi_compat import versions
from fi_compat.features import Features
from fi_compat.gpus import Gpu
from fi_compat.spec import BLOCK, LayerSpec, round_up
from fi_compat.verdict import Verdict
from fi_compat.versions import hand_over, kernels, methods
from fi_compat.versions.defect import Action, Call, Defect, Effect
from fi_compat.versions.defects import affecting
from fi_compat.versions.eras import era_of, reads_logits_as_known
from fi_compat.versions.route import ROW_SCALED, Kernel, Recipe, Route

_MAX_GRID_TILES = 65_535
_SMALLEST_TILE, _LARGEST_TILE = 8, 128


class _Way(NamedTuple):
    route: Route | None
    objections: list[str]
    avoided: list[Defect]
    """The defects among the objections."""


def assess(features: Features, gpu: Gpu | None, spec: LayerSpec, native: bool) -> Verdict[Recipe]:
    """Judge the trtllm backend, with FlashInfer's routing or with ours."""
    objections = [*machine_objections(features, gpu)]
    if not features.parameters:
        return Verdict(tuple(objections))
    if absent := [*kernels.absences(features, spec)]:
        return Verdict((*objections, *absent))
    kernel, avoided = _kernel(features, spec)
    objections += _shapes(features, spec, kernel, avoided)
    inside = _native(features, spec, kernel)
    outside = _external(features, spec, kernel, own_router=True)
    pre_routed = _external(features, spec, kernel, own_router=False)
    way = inside if native else outside
    objections += way.objections
    if not spec.options:
        objections += [text for text in pre_routed.objections if text not in objections]
    if objections or way.route is None:
        return Verdict(tuple(objections))

    call = Call(features, spec, way.route)
    avoided += [] if native else inside.avoided
    mended = affecting(call, Action.MEND)
    workarounds = [f"{defect.id}: {defect.remedy}" for defect in (*avoided, *mended)]
    workarounds += [*hand_over.describe(way.route), *_reshaping(spec, way.route)]
    warnings = tuple(_warning(features, defect) for defect in affecting(call, Action.WARN))
    return Verdict(
        workarounds=tuple(workarounds),
        caveats=(*_caveats(call, pre_routed.route), *warnings),
        warnings=warnings,
        details=Recipe(way.route, None if pre_routed.objections else pre_routed.route),
    )


def plain_route(features: Features, spec: LayerSpec) -> Route | None:
    """The call that a user would make: FlashInfer's routing, with no remedy and no limit minded.

    None where the build has no kernel for the weights, or no method for the router.
    """
    known = set(features.enums.get("RoutingMethodType", ()))
    method = next((each for each in methods.methods_for(spec.routing) if each in known), None)
    if method is None or any(kernels.absences(features, spec)):
        return None
    return _as_given(features, spec, _own_kernel(spec), method)


def is_wrong_if_direct(features: Features, spec: LayerSpec) -> bool:
    """Would the plain call give a wrong result for ordinary input, and no error?"""
    route = plain_route(features, spec)
    if route is None:
        return False
    actions = [Action.ROUTE_OUTSIDE, Action.AVOID_KERNEL]
    if spec.hidden % kernels.hidden_multiple(features, route.kernel):
        actions.append(Action.MEND)  # The other mended defects depend on how the caller calls.
    defects = affecting(Call(features, spec, route), *actions)
    return any(each.effect is Effect.WRONG and each.present_in(features) for each in defects)


def machine_objections(features: Features, gpu: Gpu | None) -> Iterator[str]:
    if gpu is None or gpu.capability[0] != 10:
        here = f"{gpu.name} is {gpu.architecture}" if gpu else "this is a CPU"
        yield f"FlashInfer's trtllm kernels need sm_100, sm_103 or sm_107; {here}"
    elif gpu.capability[1] > 3 and features.parameters and not features.markers.get("sm107-module"):
        yield f"this build has no module for {gpu.architecture}; FlashInfer 0.6.16 is the first"
    if features.status == "missing":
        yield "FlashInfer is not installed; run `pip install flashinfer-python`"
    elif features.status == "broken":
        yield f"the FlashInfer installation is broken: {' '.join(features.problems)}"
    elif versions.is_older(features):
        yield f"FlashInfer {features.version} is older than {versions.OLDEST}; upgrade it"


def _own_kernel(spec: LayerSpec) -> Kernel:
    return "block" if spec.format == "per-tensor" and not spec.static_scales else spec.format


def _kernel(features: Features, spec: LayerSpec) -> tuple[Kernel, list[Defect]]:
    """Choose the kernel, and name the defects that rule out the per-tensor one."""
    if (kernel := _own_kernel(spec)) != "per-tensor":
        return kernel, []
    any_call = Call(features, spec, _as_given(features, spec, "per-tensor", ""))
    defects = affecting(any_call, Action.AVOID_KERNEL)
    return "block" if defects and spec.given_layout is None else "per-tensor", defects


def _shapes(
    features: Features, spec: LayerSpec, kernel: Kernel, avoided: list[Defect]
) -> Iterator[str]:
    depth = kernels.hidden_multiple(features, kernel)
    if spec.hidden % depth and (kernel not in ROW_SCALED or spec.given_layout):
        way_out = "; fi_compat.prepare pads it" if kernel in ROW_SCALED else ""
        yield f"the hidden size must be a multiple of {depth}, not {spec.hidden}{way_out}"
    if spec.given_layout is None:
        return
    # What follows could be mended by repacking the weights, which a drop-in call must not do.
    yield from (_objection(defect) for defect in avoided)
    if spec.dead_blocks and kernel == "block" and features.markers.get("zero-block-nan", True):
        yield "zero-block-nan: these weights have all-zero blocks, which give NaN before 0.6.2"
    is_early = features.markers.get("per-tensor-weights-on-input", True)
    multiple = BLOCK if is_early and kernel != "nvfp4" else 64
    if spec.intermediate % multiple:
        yield f"the intermediate size must be a multiple of {multiple}, not {spec.intermediate}"


def _as_given(features: Features, spec: LayerSpec, kernel: Kernel, method: str) -> Route:
    era, top_k = era_of(features, kernel), spec.routing.top_k
    return Route(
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
        padded_hidden=_padded_hidden(features, spec, kernel),
    )


def _padded_hidden(features: Features, spec: LayerSpec, kernel: Kernel) -> int:
    padded = round_up(spec.hidden, kernels.hidden_multiple(features, kernel))
    can_pad = kernel in ROW_SCALED and spec.given_layout is None
    return padded if can_pad and padded > spec.hidden else 0


def _native(features: Features, spec: LayerSpec, kernel: Kernel) -> _Way:
    if not reads_logits_as_known(features):
        return _Way(None, ["this build's source does not show how it reads logits"], [])
    objections: list[str] = []
    avoided: list[Defect] = []
    for method in methods.methods_for(spec.routing):
        route = _as_given(features, spec, kernel, method)
        found = [*methods.objections(features, spec, kernel, method)]
        defects = affecting(Call(features, spec, route), Action.ROUTE_OUTSIDE)
        if method not in features.limits:
            defects = []
        found += [*_signature(features, spec, route), *map(_objection, defects)]
        if not found:
            return _Way(_mended(features, spec, route), [], [])
        objections += found
        avoided += [defect for defect in defects if defect not in avoided]
    unique = list(dict.fromkeys(objections))
    return _Way(None, unique or ["no FlashInfer routing method computes this router"], avoided)


def _external(features: Features, spec: LayerSpec, kernel: Kernel, own_router: bool) -> _Way:
    route = hand_over.cheapest(features, spec, kernel, own_router)
    if route is None:
        return _Way(None, ["this build's source shows no safe way to take chosen experts"], [])
    route = _mended(features, spec, route)
    objections = [*_signature(features, spec, route)]
    if route.kind != "packed" or not route.direct or spec.routing.weight_on_input:
        # Synthetic logits renumber the experts, and sums of calls mix per-call results.
        needs = "needs FlashInfer's routing, or its pre-routed function in one call"
        harmless = {"activation_type", *(kernels.BY_EXPERT if route.calls == 1 else ())}
        objections += [f"{option} {needs}" for option in sorted(spec.options - harmless)]
    elif "routing_replay_out" in spec.options:
        objections.append("routing_replay_out is written only by FlashInfer's own routing")
    return _Way(route, objections, [])


def _signature(features: Features, spec: LayerSpec, route: Route) -> Iterator[str]:
    name = route.function
    if name not in features.parameters:
        yield f"this build has no {name}"
        return
    parameters, supplied = features.parameters[name], kernels.supplied(route.kernel)
    renamed = {"activation_type"} if "gated_act_type" in parameters else set()
    for option in sorted(spec.options.difference(parameters, renamed)):
        yield f"this build's {name} has no {option}"
    for unknown in sorted(set(features.required[name]) - supplied):
        yield f"this build's {name} requires {unknown}, which is new to fi_compat"
    first = "routing_logits" if route.kind == "packed" else "topk_ids"
    for gone in sorted(supplied - {first, "tile_tokens_dim", *parameters}):
        yield f"this build's {name} no longer takes {gone}"
    if route.kind != "native" and route.method not in features.enums.get("RoutingMethodType", {}):
        yield f"this build's source does not show {route.method} routing"


def _mended(features: Features, spec: LayerSpec, route: Route) -> Route:
    remedies = frozenset(each.id for each in affecting(Call(features, spec, route), Action.MEND))
    rows = (_MAX_GRID_TILES - route.columns) * _SMALLEST_TILE
    if "int32-overflow" in remedies:
        widest = max(2 * round_up(spec.intermediate, BLOCK), spec.hidden)
        rows = min(rows, 2**31 // widest - _LARGEST_TILE * route.slice_size)
    max_tokens = max(1, rows // (route.top_k * route.rows))
    padded = _padded_hidden(features, spec, route.kernel)
    if "fp4-input-overflow" in remedies:
        max_tokens = min(max_tokens, (2**31 - 1) // ((padded or spec.hidden) * route.rows))
    return dataclasses.replace(
        route, remedies=remedies, max_tokens=max_tokens, padded_hidden=padded
    )


def _objection(defect: Defect) -> str:
    return f"{defect.id}: {defect.symptom}"


def _warning(features: Features, defect: Defect) -> str:
    way_out = f" First good release: {defect.first_good}." if defect.first_good else ""
    return (
        f"{defect.id}: on FlashInfer {features.version}, for {defect.trigger}, {defect.symptom}. "
        f"Remedy: {defect.remedy}.{way_out}"
    )


def _reshaping(spec: LayerSpec, route: Route) -> Iterator[str]:
    if spec.format == "per-tensor" and not spec.static_scales:
        yield "dynamic-scales: the block kernel runs these weights; the per-tensor one is static"
    if spec.intermediate % BLOCK and spec.given_layout is None:
        padded = round_up(spec.intermediate, BLOCK)
        yield f"padding: the intermediate size is padded from {spec.intermediate} to {padded}"
    if route.padded_hidden:
        yield f"padding: the hidden size is padded from {spec.hidden} to {route.padded_hidden}"


def _caveats(call: Call, pre_routed: Route | None) -> Iterator[str]:
    features, spec, route = call
    if call.native() and route.logits in ("bf16", "bf16-in-fp32"):
        yield (
            "logits-rounded: logits are rounded to bf16, which can change a near-tied choice; "
            'routing="external" keeps fp32'
        )
    for defect in affecting(call, Action.NOTE):
        yield f"{defect.id}: for {defect.trigger}, {defect.symptom}. Remedy: {defect.remedy}."
    if pre_routed and pre_routed.calls > route.calls:
        yield f"pre-routed-calls: topk_ids input takes {pre_routed.calls} FlashInfer calls"
    if spec.static_scales and route.kernel == "block":
        yield "static-scales-unused: activations get dynamic scales, one per 128 values"
    if versions.is_newer(features):
        yield (
            f"newer-build: FlashInfer {features.version} is newer than {versions.NEWEST}, "
            "the newest that fi_compat knows; leave the self-check on"
        )
