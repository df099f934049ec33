"""The routing half of the native model: each build's checks, and what it then really reads."""

import functools
from dataclasses import dataclass

import torch
from packaging.version import Version

METHODS = (
    *("Default", "Renormalize", "DeepSeekV3", "Llama4", "RenormalizeNaive", "TopK"),
    *("SigmoidRenorm", "MiniMax2", "Sigmoid", "TopKSigmoid", "Unspecified"),
    *("LogitBiasSigmoidRenorm", "LogitBiasSigmoid"),
)
_SINCE = {
    **dict.fromkeys(("Default", "SigmoidRenorm", "MiniMax2"), "0.6.8"),
    **dict.fromkeys(("LogitBiasSigmoidRenorm", "LogitBiasSigmoid"), "0.7.8"),
    "Sigmoid": "0.6.11",
    "TopKSigmoid": "0.6.18",
}
_SOFTMAX = ("Renormalize", "RenormalizeNaive")
_BIASED = ("DeepSeekV3", "MiniMax2", "LogitBiasSigmoidRenorm", "LogitBiasSigmoid")


@dataclass(frozen=True)
class Era:
    version: Version

    @functools.cache  # noqa: B019 (a process has one era)
    def before(self, release):
        # The one nightly that we pin computes as 0.5.0 does.
        version = Version("0.5.0") if self.version == Version("0.4.1.dev20251027") else self.version
        return version < Version(release)

    def within(self, first, first_good):
        return not self.before(first) and self.before(first_good)


def check(condition, message):
    if not condition:
        raise RuntimeError(f"Check failed: {message}")


def raw(tensor, dtype=None):
    """What a kernel sees through the bare pointer: no strides, and the type that it expects."""
    if dtype is None and tensor.is_contiguous():
        return tensor
    flat = tensor.as_strided((tensor.numel(),), (1,))
    return flat.view(dtype or tensor.dtype)[: tensor.numel()].view(tensor.shape)


def route(era, call, kernel):
    """Return the weights, rounded to bf16, and the ids."""
    method, experts, top_k = METHODS[call.routing_method_type], call.num_experts, call.top_k
    check(not era.before(_SINCE.get(method, "0")), "Unimplemented routing method")
    _check_sizes(era, call, method, kernel)
    if call.routing_logits is None:
        return _given(era, call)

    logits = _read_logits(era, call, method, kernel)
    if not era.before("0.6.8") and not _has_tier(method, experts, top_k):
        check(era.before("0.6.16"), "no routing kernel is compiled for this size")
        return torch.full((len(logits), top_k), torch.nan), logits.topk(top_k).indices
    if method in _BIASED:
        weights, ids = _biased(era, call, method, logits)
    else:
        ids = _top_k(era, logits, top_k)
        weights = (logits.softmax(-1) if method == "Default" else logits).gather(1, ids)
        if method in _SOFTMAX:
            weights = weights.softmax(-1)
        elif method not in ("Default", "TopK"):
            weights = _sigmoid(weights)
            if method == "SigmoidRenorm" and call.norm_topk_prob:
                weights = weights / weights.sum(-1, keepdim=True)
    since = "0.6.18" if method == "Llama4" else "0.6.8" if (call.n_group or 1) > 1 else "0.6.13"
    if call.routing_replay_out is not None and not era.before(since):
        call.routing_replay_out[: len(ids)] = ids
    return weights.bfloat16().float(), ids


def _check_sizes(era, call, method, kernel):
    block = kernel in ("block", "mxfp8") or (kernel == "nvfp4" and era.before("0.5.3"))
    experts, top_k, groups = call.num_experts, call.top_k, call.n_group or 0
    check(call.local_expert_offset + call.local_num_experts <= experts, "bad expert range")
    if block or era.before("0.6.8"):
        check(experts % 4 == 0, "num_experts must be divisible by 4")
    if block or era.before("0.5.3"):
        check(experts > top_k, "num_experts must be greater than top_k")
    if era.before("0.5.0") and kernel != "nvfp4":
        check(None not in (call.n_group, call.topk_group, call.routed_scaling_factor), "None")
        check(top_k <= (8 if groups else 1), "top_k is too large")
    elif method != "DeepSeekV3" and (block or era.before("0.5.3")):
        check(groups <= (0 if era.before("0.6.3") else 1), "only DeepSeekV3 has groups")
    if method in _SOFTMAX:
        check(block or not era.within("0.5.0", "0.5.3"), "per-tensor has no Renormalize")
        check(not block or top_k <= (10 if era.before("0.6.7") else 32), "top_k is too large")

    if method == "Llama4":
        check(top_k == 1 and experts <= 128, "Llama4 takes top-1 of 128")
    elif method == "DeepSeekV3":
        check(top_k <= 8 or (experts > 384 and not era.before("0.6.7")), "top_k is too large")
        if groups > 1:
            check(groups <= (12 if era.before("0.5.0") else 8), "too many groups")
            check(experts <= 32 * groups and call.topk_group <= 4, "groups are too large")
        elif era.before("0.6.8"):
            check(experts <= (384 if era.before("0.6.3") else 512), "too many experts")
            check(not (era.before("0.5.0") and 128 < experts <= 256), "too many experts")
    elif era.before("0.6.7"):
        most = (128, 8) if era.before("0.5.0") else (512, 10)
        check(experts <= most[0] and top_k <= most[1], "too many experts or choices")


def _has_tier(method, experts, top_k):
    most = (2048, 32) if method in _SOFTMAX else (1024, 32) if method in _BIASED else (256, 8)
    return experts <= most[0] and top_k <= most[1]


def _read_logits(era, call, method, kernel):
    logits = call.routing_logits
    check(logits.shape == (len(call.hidden_states), call.num_experts), "logits have a wrong shape")
    if not era.before("0.6.8"):
        check(logits.dtype in (torch.float32, torch.bfloat16), "logits must be float or bfloat16")
        return raw(logits).float()
    read = torch.float32 if method == "DeepSeekV3" else torch.bfloat16
    demanded = torch.float32 if era.before("0.5.0") else read
    if call.use_routing_scales_on_input:
        demanded = torch.bfloat16
    if kernel == "nvfp4" and (method != "DeepSeekV3" or era.before("0.6.2")):
        demanded = logits.dtype
    check(logits.dtype == demanded, f"routing_logits must be {demanded}")
    return raw(logits, read).float()


def _given(era, call):
    ids, weights = raw(call.expert_indices), call.expert_weights
    check(ids.shape == (len(call.hidden_states), call.top_k), "expert_indices has a wrong shape")
    if weights is None or weights.shape != ids.shape:
        ids, weights = ids >> 16, ids.to(torch.int16).view(torch.bfloat16)
    if not era.before("0.6.8") and len(ids) <= 16:
        ids = ids.masked_fill((ids[:, :, None] == ids[:, None, :]).tril(-1).any(-1), -1)
    return weights.float(), ids.long()


def _best(scores, count):
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def _top_k(era, logits, top_k):
    experts = logits.shape[1]
    if era.within("0.5.0", "0.6.7") and experts > 128:
        if top_k < 10:  # Slots that nothing wrote compete; on Hopper they beat negative logits.
            ids = _best(torch.nn.functional.pad(logits, (0, top_k)), top_k)
            return torch.where(ids < experts, ids, 0)
        if experts > 384:
            logits = logits.scatter(1, 384 + _best(logits[:, 384:], 128)[:, 8:], -torch.inf)
    return _best(logits, top_k)


def _sigmoid(logits):
    return 0.5 * torch.tanh(0.5 * logits) + 0.5


def _biased(era, call, method, logits):
    groups, top_k = call.n_group or 1, call.top_k
    if call.routing_bias is None:
        if era.before("0.6.8") or groups == 1:
            return torch.full((len(logits), top_k), torch.nan), _best(logits, top_k)
        bias = torch.zeros(call.num_experts)
    else:
        misread = era.before("0.5.0") or era.within("0.6.7", "0.6.8")
        bias = raw(call.routing_bias, torch.bfloat16 if misread else None).float()
    if groups > 1 and not era.before("0.6.8"):
        bias = bias.bfloat16().float()
    scale = 1.0 if call.routed_scaling_factor is None else call.routed_scaling_factor
    if method.startswith("LogitBias"):
        ids = _best(logits + bias, top_k)
        weights = logits.gather(1, ids).sigmoid()
        total = weights.sum(-1, keepdim=True) + 1e-20 if method.endswith("Renorm") else 1
        return weights * scale / total, ids

    scores = _sigmoid(logits)
    ranking = scores + bias
    if groups > 1:
        by_group = ranking.view(len(logits), groups, -1)
        kept = _best(by_group.topk(2).values.sum(-1), 4 if era.before("0.6.3") else call.topk_group)
        allowed = torch.zeros(len(logits), groups, dtype=torch.bool).scatter(1, kept, True)
        ranking = by_group.masked_fill(~allowed[..., None], -torch.inf).flatten(1)
    ids = _best(ranking, top_k)
    weights = scores.gather(1, ids)
    if era.before("0.6.2") and ranking.gather(1, ids).min() < -1:
        return torch.full_like(weights, torch.nan), ids
    if groups == 1 and era.within("0.6.8", "0.6.18"):
        weights = ranking.gather(1, ids) - bias[ids]
    if method == "MiniMax2" and era.before("0.6.13"):
        scale = 1.0
    guarded = method == "MiniMax2" or not era.before("0.6.17" if groups > 1 else "0.6.15")
    return weights * scale / (weights.sum(-1, keepdim=True) + 1e-20 * guarded), ids
