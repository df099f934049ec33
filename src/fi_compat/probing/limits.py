"""Reads how many experts and choices each routing method of a build can take."""

import re

from fi_compat.probing.markers import Texts

Tiers = list[tuple[int, int]]
GROUPED = "DeepSeekV3 (grouped)"

# Which row of the tier table serves which methods.
_POLICIES = {
    ("NoOp", "Softmax"): ("Renormalize", "RenormalizeNaive"),
    ("Softmax", "NoOp"): ("Default",),
    ("NoOp", "NoOp"): ("TopK",),
    ("Sigmoid", "SumNormalize"): ("SigmoidRenorm", "Sigmoid"),
    ("NoOp", "Sigmoid"): ("TopKSigmoid",),
    ("SigmoidBias", "ScaledSumNormalize"): ("DeepSeekV3", "MiniMax2"),
    ("LogitBias", "LogitBiasScaledSum"): ("LogitBiasSigmoidRenorm", "LogitBiasSigmoid"),
}
_POLICY_ROW = re.compile(r"struct PolicyTraits<(\w+)Preprocess, (\w+)Postprocess> \{([^;]*);")


def read(texts: Texts) -> dict[str, Tiers]:
    """Return the widest (experts, top_k) pairs of each method that the runner implements."""
    limits = _deepseek(texts) | _untiered(texts) | _tiered(texts)
    llama4 = "NumExpertsLimit", "MaxSupportedExperts", "MaxNumExperts"
    if experts := _constant(texts["Llama 4 kernel"], *llama4):
        limits["Llama4"] = [(experts, 1)]

    # The launcher is stricter than the kernels for some methods.
    # Read its condition, not its message, which 0.6.7 to 0.6.10 left at the old limit.
    condition = r"RenormalizeNaive[^;{]*\{ TVM_FFI_ICHECK\((?:args->)?top_k <= (\d+)"
    if cap := re.search(condition, texts["launcher"]):
        for method in ("Renormalize", "RenormalizeNaive"):
            limits[method] = [(e, min(k, int(cap[1]))) for e, k in limits.get(method, [])]
    limits["DeepSeekV3"] = [
        (e, min(k, 8 if e <= 384 else _launcher_deepseek_cap(texts)))
        for e, k in limits.get("DeepSeekV3", [])
    ]

    implemented = set(re.findall(r"== RoutingMethodType::(\w+)", texts["runner"]))
    return {
        method: _widest(tiers)
        for method, tiers in sorted(limits.items())
        if tiers and method.split()[0] in implemented
    }


def _constant(text: str, *names: str) -> int | None:
    for name in names:
        if match := re.search(rf"constexpr int {name} = (\d+);", text):
            return int(match[1])
    return None


def _launcher_deepseek_cap(texts: Texts) -> int:
    match = re.search(r"max_supported_top_k = [^;]*\? 8 : (\d+);", texts["launcher"])
    return int(match[1]) if match else 8


def _deepseek(texts: Texts) -> dict[str, Tiers]:
    kernel = texts["DeepSeek kernel"]
    grouped = _constant(kernel, "NumDeepseekExperts", "NumThreads")
    plain = _constant(kernel, "NumNemotronExperts", "NumKimiK2Experts", "NumThreads")
    top_k = _constant(kernel, "NumTop22Experts", "MaxSupportedTopExperts") or 8
    if not grouped or not plain:
        return {}
    return {GROUPED: [(grouped, 8)], "DeepSeekV3": [(plain, top_k)]}


def _untiered(texts: Texts) -> dict[str, Tiers]:
    kernel = texts["softmax kernel"]
    experts = _constant(kernel, "MaxSupportedExperts", "NumExpertsLimit", "MaxNumExperts")
    top_k = _constant(kernel, "MaxSupportedTopExperts", "MaxNumTopExperts")
    if not experts or not top_k:
        return {}
    return {method: [(experts, top_k)] for method in ("Renormalize", "RenormalizeNaive", "TopK")}


def _tiered(texts: Texts) -> dict[str, Tiers]:
    return {
        method: [(int(e), int(k)) for e, k in re.findall(r"Tier<(\d+), (\d+)>", tiers)]
        for before, after, tiers in _POLICY_ROW.findall(texts["tier table"])
        for method in _POLICIES.get((before, after), ())
    }


def _widest(tiers: Tiers) -> Tiers:
    return sorted(
        (e, k)
        for e, k in set(tiers)
        if not any(e <= other[0] and k <= other[1] and other != (e, k) for other in tiers)
    )
