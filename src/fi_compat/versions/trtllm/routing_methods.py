"""FlashInfer's routing methods, by name: what each computes and what it insists on."""

from collections.abc import Iterator

from fi_compat.features import Features
from fi_compat.probing.limits import GROUPED
from fi_compat.spec import LayerSpec, Routing
from fi_compat.versions.trtllm.kernels import Kernel

SCALED = frozenset({"DeepSeekV3", "MiniMax2", "LogitBiasSigmoid", "LogitBiasSigmoidRenorm"})
"""The methods that apply routed_scaling_factor and routing_bias. The others ignore both."""


def methods_for(routing: Routing) -> tuple[str, ...]:
    """Name the methods that compute this routing, best first, leaving its scale aside."""
    sigmoid = routing.score == "sigmoid"
    if routing.weight_on_input:
        plain = sigmoid and not (routing.renormalize or routing.bias or routing.grouped)
        return ("Llama4",) if plain and routing.top_k == 1 else ()
    if routing.grouped:
        return (
            ("DeepSeekV3",) if sigmoid and routing.renormalize and routing.bias != "logits" else ()
        )
    if routing.score == "softmax":
        return () if routing.bias else ("Renormalize",) if routing.renormalize else ("Default",)
    if not sigmoid:
        return ("TopK",) if routing.score == "raw" else ()
    if routing.bias == "logits":
        return ("LogitBiasSigmoidRenorm",) if routing.renormalize else ("LogitBiasSigmoid",)
    if routing.renormalize:
        # With a zero bias these equal SigmoidRenorm, and unlike it they guard their division.
        return "DeepSeekV3", "MiniMax2"
    return () if routing.bias else ("TopKSigmoid", "Sigmoid")


def routing_of(
    method: str, top_k: int, groups: tuple[int, int], scale: float, has_bias: bool, normalize: bool
) -> Routing | None:
    """Say what the newest release computes for a method; None if it computes nothing."""
    match method:
        case "Default":
            return Routing("softmax", top_k)
        case "Renormalize" | "RenormalizeNaive":
            return Routing("softmax", top_k, renormalize=True)
        case "TopK":
            return Routing("raw", top_k)
        case "SigmoidRenorm":
            return Routing("sigmoid", top_k, renormalize=normalize)
        case "Sigmoid" | "TopKSigmoid" | "Llama4":
            return Routing("sigmoid", top_k)
        case "DeepSeekV3" | "MiniMax2":
            return Routing("sigmoid", top_k, True, scale, *groups, "scores" if has_bias else None)
        case "LogitBiasSigmoid" | "LogitBiasSigmoidRenorm":
            return Routing("sigmoid", top_k, method.endswith("Renorm"), scale, bias="logits")
    return None


def fits_a_tier(features: Features, spec: LayerSpec, method: str) -> bool:
    tiers = features.limits.get(GROUPED if spec.routing.grouped else method, ())
    return any(spec.num_experts <= e and spec.routing.top_k <= k for e, k in tiers)


def objections(features: Features, spec: LayerSpec, kernel: Kernel, method: str) -> Iterator[str]:
    """Give each limit of this build that the method would break on this layer."""
    routing, experts = spec.routing, spec.num_experts
    tiers = features.limits.get(GROUPED if routing.grouped else method)
    if not tiers or method not in features.enums.get("RoutingMethodType", {}):
        yield f"this build's source does not show {method} routing"
        return
    if not fits_a_tier(features, spec, method):
        widest = " or ".join(f"{e} experts, top-{k}" for e, k in tiers)
        yield f"{method} routes at most {widest}; this layer has {experts}, top-{routing.top_k}"
    elif method == "DeepSeekV3" and routing.top_k > 8 and experts <= 384:
        yield f"DeepSeekV3 routes at most top-8 of {experts} experts, not top-{routing.top_k}"
    if experts % 4 or experts <= routing.top_k:
        yield f"{method} needs more experts than top_k and a multiple of 4, not {experts}"
    if method == "Llama4" and not kernel.weights_the_input:
        yield "only the per-tensor kernel can put the weight on the expert's input"
    if routing.grouped:
        size = experts // routing.n_group
        if not (routing.n_group <= 8 and 2 <= size <= 32 and routing.topk_group <= 4):
            yield (
                "DeepSeekV3 keeps at most 4 of at most 8 groups of 2 to 32 experts; this layer "
                f"keeps {routing.topk_group} of {routing.n_group} groups of {size}"
            )
        if routing.top_k >= routing.topk_group * size:
            yield "DeepSeekV3 needs the kept groups to hold more experts than top_k"
