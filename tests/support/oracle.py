"""The right answer, written from the models' definitions and sharing no code with fi_compat."""

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn
ROW_TOLERANCE = 0.15
_BY_SCORE = "DeepSeekV3", "MiniMax2", "DeepSeekV4", "Ernie"


@dataclass(frozen=True)
class Rule:
    """A routing, by FlashInfer's name for it, or by that of the model that has it."""

    method: str
    top_k: int
    groups: tuple[int, int] = (1, 1)
    scale: float = 1.0

    @property
    def biased(self):
        return self.method in (*_BY_SCORE, "GptOss") or self.method.startswith("LogitBias")

    @property
    def on_input(self):
        return self.method == "Llama4"


@dataclass(frozen=True)
class Activation:
    """What lies between an expert's matrices, and whether both have a bias."""

    name: str = "SwiGLU"
    alpha: float = 1.0
    beta: float = 0.0
    limit: float | None = None
    biased: bool = False

    def __str__(self):
        terms = (name for name, value in vars(self).items() if value != getattr(Activation, name))
        return "+".join([self.name, *(name for name in terms if name != "name")])

    @property
    def gated(self):
        return self.name != "ReLU2"

    def __call__(self, first):
        if not self.gated:
            return first.clamp_min(0) ** 2
        gate, up = first.chunk(2, -1)
        if self.name == "GeGLU":
            return (
                up
                * gate
                * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
                / 2
            )
        if self.name == "SwiGLUStep":
            limit = self.limit
            return (gate * gate.sigmoid()).clamp_max(limit) * up.clamp(-limit, limit)
        if self.limit is not None:
            gate, up = gate.clamp_max(self.limit), up.clamp(-self.limit, self.limit)
        return gate * (self.alpha * gate).sigmoid() * (up + self.beta)


PLAIN = Activation()


def route(rule, logits, bias=None, precision=torch.double):
    """Return weights, ids, and how far each row's choice is from a tie."""
    logits = logits.to(precision)
    bias = 0 if bias is None or not rule.biased else bias.to(precision)
    if rule.method in ("Default", "Renormalize", "RenormalizeNaive", "Ernie", "GptOss"):
        scores = (logits + bias * (rule.method == "GptOss")).softmax(-1)
    elif rule.method == "DeepSeekV4":
        scores = logits.exp().log1p().sqrt()
    else:
        scores = logits if rule.method == "TopK" else logits.sigmoid()
    ranking = (scores if rule.method in _BY_SCORE else logits) + bias
    margin = torch.full((len(logits),), torch.inf, dtype=precision, device=logits.device)

    count, kept = rule.groups
    if kept < count:
        by_group = ranking.view(len(logits), count, logits.shape[1] // count)
        members = min(2 if rule.method == "DeepSeekV3" else 1, by_group.shape[-1])
        best = by_group.topk(members).values.sum(-1).topk(kept + 1)
        margin = best.values[:, -2] - best.values[:, -1]
        allowed = torch.nn.functional.one_hot(best.indices[:, :kept], count).sum(1).bool()
        ranking = torch.where(allowed[..., None], by_group, -torch.inf).flatten(1)
    best = torch.nn.functional.pad(ranking, (0, 1), value=-torch.inf).topk(rule.top_k + 1)
    margin = torch.minimum(margin, best.values[:, -2] - best.values[:, -1])
    ids = best.indices[:, :-1].clamp_max(logits.shape[1] - 1)

    weights = scores.gather(1, ids)
    if "Renorm" in rule.method or rule.method in (*_BY_SCORE, "GptOss"):
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return (weights * rule.scale).float(), ids, margin


def experts(
    x,
    gate_up,
    down,
    ids,
    weights,
    offset=0,
    on_input=False,
    rounding=None,
    activation=PLAIN,
    biases=(),
):
    """Run float experts. `gate_up` and `down` hold those from `offset` on. Other ids add 0.

    `rounding(values, expert)` quantises the intermediate values, and with None for it the input.
    """
    rounding = rounding or (lambda values, expert: values)
    x, out = x.float(), torch.zeros(x.shape, device=x.device)
    local = (ids.long() - offset).flatten()
    local = torch.where((local >= 0) & (local < len(down)), local, len(down))
    groups = local.argsort().split(local.bincount(minlength=len(down) + 1).tolist())
    for expert, pairs in enumerate(groups[:-1]):
        if len(pairs):
            tokens, weight = pairs // ids.shape[1], weights.flatten()[pairs, None].float()
            inputs = rounding(x[tokens] * (weight if on_input else 1), None)
            first, second = [each[expert].to(x.device) for each in biases] or (0, 0)
            inner = activation(inputs @ gate_up[expert].T + first)
            result = rounding(inner, expert) @ down[expert].T + second
            out.index_add_(0, tokens, result * (1 if on_input else weight))
    return out


def relative_errors(got, expected):
    """Relative L2 error overall and in the worst row. A row that should be zero must be zero."""
    if not len(expected):
        return 0.0, 0.0
    overall = row_errors(got.flatten(), expected.flatten())
    return overall.item(), row_errors(got, expected).max().item()


def row_errors(got, expected):
    miss = (got.double() - expected.double()).norm(dim=-1).nan_to_num(torch.inf, torch.inf)
    return miss / expected.double().norm(dim=-1).clamp_min(1e-30)


def is_right(got, expected):
    overall, row = relative_errors(got, expected)
    return overall <= 0.08 and row <= ROW_TOLERANCE


def assert_right(got, expected):
    assert got.shape == expected.shape
    assert is_right(got, expected), "error {:.3g} overall, {:.3g} in the worst row".format(
        *relative_errors(got, expected)
    )
