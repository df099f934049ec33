"""The one list of cases. Every backend and every level of the rig drives it through `fp8_moe`."""

import dataclasses
import random
from dataclasses import dataclass

import torch

import fi_compat as fc
from tests.support import oracle, problems
from tests.support.oracle import Activation, Rule


@dataclass(frozen=True)
class Case:
    name: str
    rule: Rule
    experts: int
    tokens: int = 7
    format: str = "block"
    share: tuple[int, int] | None = None
    """The first local expert, and how many there are."""
    hidden: int = 256
    inner: int = 128
    twists: str = ""
    """Words for what is unusual about the call; `run` gives each its meaning."""
    seed: int = 0
    activation: Activation = oracle.PLAIN

    def __str__(self):
        activation = [str(self.activation)] * (self.activation != oracle.PLAIN)
        return "-".join(
            [self.name, self.format, *activation, f"T{self.tokens}", *self.twists.split()]
        )

    def but(self, twists="", **changes):
        return dataclasses.replace(self, twists=f"{self.twists} {twists}".strip(), **changes)


class OwnRouter(fc.Router):
    """A user's router: the lowest logits win, with weights of either sign."""

    def select_experts(self, logits):
        ids = logits.argsort(dim=-1, stable=True)[:, : self.top_k]
        return torch.cos(ids.float()) + 0.25, ids


def _kill_experts(gate_up, gate_up_scale, down, down_scale, *global_scales):
    gate_up.view(torch.uint8)[0::4] = 0
    gate_up_scale[1::4] = 1e-23
    down_scale[1::4] = 1e-23


def odd_ids(ids, weights, experts):
    ids, weights = ids.clone(), weights.clone()
    ids[0::5, 0] = -1
    ids[1::5, -1] = experts
    ids[2::5, 0] = ids[2::5, -1]
    ids[3::10] = -7
    ids[8::10] = ids[8::10, :1]
    ids[4::5, 0] = 2**16 + 1  # Expert 1, to whoever keeps only 16 bits.
    weights[0::5, 0] = torch.nan  # A skipped choice's weight is never read.
    return ids, weights


def _strided(tensor):
    if tensor.ndim < 2:
        return tensor
    wide = torch.zeros((*tensor.shape[::-1], 2), dtype=tensor.dtype, device=tensor.device)
    return wide[..., 1].T.copy_(tensor)


def run(case, device="cpu", with_answer=True, **options):
    """Return the layer, its output, and if wanted the right output for the rows that have one."""
    twists, rule, tokens = set(case.twists.split()), case.rule, case.tokens
    offset, local = case.share or (0, case.experts)
    stored = problems.experts(local, case.hidden, case.inner, case.format, device, case.activation)
    if "dead-experts" in twists:
        stored = stored.changed(_kill_experts)
    bias = problems.bias_for(rule, case.experts, device)
    router = OwnRouter(rule.top_k) if "own-router" in twists else problems.router_for(rule, bias)
    if "weight-on-input" in twists:
        router.weight_on_input = True
    if "external" in twists:
        options["routing"] = "external"
    weights = stored.weights(num_experts=case.experts, expert_offset=offset)
    layer = fc.prepare(weights, router, **options)

    favour = offset if "one-expert" in twists else None
    logits = problems.logits_for(rule, tokens, case.experts, bias, device, case.seed, favour=favour)
    topk_weights, topk_ids = oracle.route(rule, logits, bias)[:2]
    if "own-router" in twists:
        topk_weights, topk_ids = router.select_experts(logits)
    if "one-expert" in twists and "pre-routed" in twists:
        topk_ids = torch.full_like(topk_ids, offset)
    if "odd-ids" in twists:
        topk_ids, topk_weights = odd_ids(topk_ids, topk_weights, case.experts)

    x = problems.activations(tokens, case.hidden, device, case.seed)
    x = x.half() if "fp16" in twists else x
    real = torch.ones(tokens, dtype=torch.bool, device=device)
    if "padding" in twists:
        x[1::7] = 0
        real[2::7] = real[4::7] = real[5::7] = False
    arguments, values = {"x": x}, x
    if "quantized" in twists:
        arguments["x"], arguments["x_scale"], values = problems.quantized(x, case.format, 1.5)
    if "padding" in twists:
        for start, filler in ((2, torch.nan), (4, torch.inf), (5, -torch.inf)):
            logits[start::7] = topk_weights[start::7] = filler
            arguments["x"][start::7] = torch.nan if "quantized" in twists else filler
    # Only FlashInfer rounds activations to four bits.
    rounding = stored.rounding if layer.plan.backend == "trtllm" else None
    choice = topk_ids, topk_weights, offset, router.weight_on_input
    expected = None
    if with_answer:
        terms = rounding, case.activation, stored.biases
        expected = oracle.experts(values, *stored.dense, *choice, *terms)[real]

    if "pre-routed" in twists:
        arguments["topk_ids"] = topk_ids if case.seed % 2 else topk_ids.int()
        arguments["topk_weights"] = topk_weights
    else:
        arguments["router_logits"] = logits.bfloat16() if "bf16-logits" in twists else logits
    if "out" in twists:
        arguments["out"] = torch.full_like(x, torch.nan)
    if "ready" in twists:  # As FlashInfer itself takes it.
        arguments["x_scale"] = arguments["x_scale"].T.contiguous().T
    if "strided" in twists:
        arguments = {name: _strided(tensor) for name, tensor in arguments.items()}
    if "batched" in twists:
        arguments = {n: t.unflatten(0, (2, -1)) if t.ndim else t for n, t in arguments.items()}

    before = {name: tensor.clone() for name, tensor in arguments.items() if name != "out"}
    got = fc.fp8_moe(layer=layer, **arguments)
    assert got.shape == arguments["x"].shape
    assert got.dtype == (
        torch.bfloat16 if "quantized" in twists and "out" not in twists else x.dtype
    )
    assert got is arguments.get("out", got)
    for name, tensor in before.items():
        torch.testing.assert_close(arguments[name].double(), tensor.double(), equal_nan=True)
    return layer, got.reshape(tokens, case.hidden)[real], expected


QWEN3 = Case("qwen3-30b", Rule("Renormalize", 8), 128)
CODER = Case("qwen3-coder", Rule("Renormalize", 8), 160)
NEXT = Case("qwen3-next", Rule("Renormalize", 10), 512)
DEEPSEEK = Case("deepseek-v3", Rule("DeepSeekV3", 8, (8, 4), 2.5), 256)
KIMI = Case("kimi-k2", Rule("DeepSeekV3", 8, scale=2.827), 384)
LITE = Case("deepseek-v2-lite", Rule("Default", 6), 64, format="static")
LLAMA4 = Case("llama4", Rule("Llama4", 1), 16, format="static", hidden=512)
SMALL = Case("small", Rule("Renormalize", 4), 32)

MODELS = [
    model.but(tokens=tokens)
    for model in (
        QWEN3,
        QWEN3.but(name="qwen3-235b", hidden=384, inner=256),
        CODER,
        NEXT,
        DEEPSEEK,
        KIMI,
    )
    for tokens in (1, 7, 300, 4096)
]

_METHODS = (
    "Default RenormalizeNaive TopK SigmoidRenorm MiniMax2 Sigmoid TopKSigmoid "
    "LogitBiasSigmoidRenorm LogitBiasSigmoid"
)
ROUTINGS = [
    *(Case(method, Rule(method, 4), 32) for method in _METHODS.split()),
    Case("deepseek-v4", Rule("DeepSeekV4", 6, scale=1.5), 256),
    Case("ernie", Rule("Ernie", 2), 12),
    Case("gpt-oss", Rule("GptOss", 4), 32),
    Case("scaled-softmax", Rule("Renormalize", 4, scale=2.5), 32),
    Case("scaled-minimax", Rule("MiniMax2", 4, scale=2.5), 32),
    Case("grouped-softmax", Rule("Default", 6, (8, 3), 16.0), 160),
    Case("two-of-eight-groups", Rule("DeepSeekV3", 4, (8, 2), 2.5), 32),
    Case("twelve-groups", Rule("DeepSeekV3", 8, (12, 4), 2.5), 384),
    Case("ungrouped-top-6", Rule("DeepSeekV3", 6, scale=2.5), 384),
    Case("top-22", Rule("DeepSeekV3", 22, scale=2.5), 512),
    Case("raw-of-512", Rule("TopK", 10), 512),
    Case("six-experts", Rule("Renormalize", 2), 6),
    Case("every-expert", Rule("Renormalize", 4), 4),
    NEXT.but("external"),
    NEXT.but("pre-routed"),
    NEXT.but("own-router"),
    NEXT.but(name="next-second-half", share=(256, 256), tokens=40),
    NEXT.but("pre-routed", name="next-eighth", share=(64, 64), tokens=40),
    DEEPSEEK.but(name="deepseek-quarter", share=(64, 64), tokens=40),
    QWEN3.but("bf16-logits", name="qwen3-eighth", share=(112, 16), tokens=40),
    SMALL.but("own-router weight-on-input"),
    LLAMA4.but(format="block"),
]

FORMATS = [
    LITE,
    LITE.but(format="per-tensor"),
    LITE.but("quantized"),
    LITE.but("quantized", format="per-tensor"),
    LITE.but("pre-routed odd-ids", tokens=12),
    LITE.but(name="ragged-intermediate", inner=176),
    LITE.but(name="ragged-intermediate", inner=176, format="per-tensor"),
    LLAMA4,
    LLAMA4.but("quantized"),
    LLAMA4.but(name="llama4-narrow", hidden=256),
    LLAMA4.but("pre-routed odd-ids", tokens=12),
    LLAMA4.but(name="llama4-128", experts=128, tokens=300),
    CODER.but(format="static"),
    DEEPSEEK.but(format="static", share=(128, 64), tokens=40),
]

_ENGINE_TWISTS = (
    "out",
    "fp16",
    "fp16 out",
    "batched out",
    "strided out",
    "quantized",
    "quantized ready bf16-logits",
    "quantized ready out",
    "quantized strided",
    "quantized batched fp16 out",
    "padding",
    "padding quantized",
    "padding external",
    "padding pre-routed",
    "dead-experts",
    "dead-experts external",
    "one-expert",
    "one-expert pre-routed",
    "pre-routed odd-ids",
    "pre-routed strided out",
)
ENGINE_INPUTS = [
    *(SMALL.but(twists, tokens=14) for twists in _ENGINE_TWISTS),
    *(SMALL.but(twists, tokens=2) for twists in ("pre-routed odd-ids", "quantized strided out")),
    *(SMALL.but(twists, tokens=0) for twists in ("", "out", "pre-routed", "quantized")),
    SMALL.but("one-expert", tokens=300),
    SMALL.but("padding", tokens=300),  # Token 127 is zero, and 127 read as FP8 is NaN.
    SMALL.but("pre-routed odd-ids", tokens=300),
    SMALL.but("padding dead-experts", tokens=14, format="static"),
    NEXT.but("padding quantized out", tokens=14),
    NEXT.but("pre-routed odd-ids", tokens=14),
    DEEPSEEK.but("padding", tokens=14),
    KIMI.but("padding", tokens=14),
    LLAMA4.but("padding", tokens=14),
]

# Up to 0.6.7 the fp32 logits of the cases above go to our router, and only these to FlashInfer's.
BF16_LOGITS = [
    case.but("bf16-logits")
    for case in (
        *(QWEN3.but(tokens=tokens) for tokens in (1, 300, 4096)),
        CODER,
        NEXT,
        LITE,
        *(Case(method, Rule(method, 4), 32) for method in ("Default", "RenormalizeNaive", "TopK")),
        Case("scaled-softmax", Rule("Renormalize", 4, scale=2.5), 32),
        SMALL.but(format="static"),
        *(
            SMALL.but(twists, tokens=14)
            for twists in ("fp16 strided out", "padding", "dead-experts", "one-expert")
        ),
    )
]

CASES = MODELS + ROUTINGS + FORMATS + ENGINE_INPUTS + BF16_LOGITS

ROW_SCALED_FORMATS = ("per-channel", "mxfp8", "nvfp4", "mxfp4")
_WIDE = SMALL.but(hidden=512, experts=8, tokens=14)
# These share their routing with the cases above, so each way to the kernel is taken only once.
_ROW_SCALED_ESSENTIALS = [
    _WIDE,
    _WIDE.but("bf16-logits"),
    _WIDE.but("pre-routed odd-ids out"),
    _WIDE.but("padding fp16 strided", name="ragged", hidden=352, inner=160, share=(2, 5)),
    _WIDE.but("own-router weight-on-input", tokens=3),
    DEEPSEEK.but(share=(64, 12)),
]
_ROW_SCALED_OTHERS = [
    *(model.but(tokens=n) for model in (QWEN3, CODER, NEXT, DEEPSEEK, KIMI) for n in (1, 300)),
    *(_WIDE.but(tokens=n) for n in (0, 40, 100, 200, 2000)),
    *(_WIDE.but(twists) for twists in ("dead-experts", "external batched out")),
    _WIDE.but(name="wide", hidden=2560, inner=384),
    NEXT.but("pre-routed odd-ids", share=(256, 256), tokens=40),
    LLAMA4,
]
_QUANTIZED_INPUTS = [
    _WIDE.but("quantized out"),
    _WIDE.but("quantized strided", name="ragged", hidden=352, inner=160),
    _WIDE.but("quantized own-router weight-on-input", tokens=3),
]


def row_scaled_cases(format, every=True):
    """Cases for the per-channel or a microscaled kernel. `every`: not only the essential ones."""
    listed = _ROW_SCALED_ESSENTIALS + _ROW_SCALED_OTHERS * every
    listed = [case.but(format=format) for case in listed + _QUANTIZED_INPUTS]
    return [case for case in listed if "quantized" not in case.twists or takes_quantized(case)]


def takes_quantized(case):
    on_input = case.rule.on_input or "weight-on-input" in case.twists
    return case.format != "nvfp4" and not (case.format.startswith("mx") and on_input)


FORMAT_NAMES = ("block", "static", "per-tensor", *ROW_SCALED_FORMATS)
# The limit is low enough for these values to reach it.
CLAMPED, GEGLU, RELU2 = Activation(limit=0.75), Activation("GeGLU"), Activation("ReLU2")
GPT_OSS = Activation(alpha=1.702, beta=1.0, limit=1.5, biased=True)
STEP = Activation("SwiGLUStep", limit=0.75)
ACTIVATIONS = CLAMPED, Activation(alpha=1.702, beta=1.0, limit=1.5), GPT_OSS, GEGLU, RELU2, STEP
ACTIVATION_CASE = _WIDE.but(tokens=7)


def random_case(seed, most_tokens=5000, formats=("block", "block", "static", "per-tensor")):
    draw = random.Random(seed)
    method = draw.choice([*_METHODS.split(), "Llama4", *["Renormalize", "DeepSeekV3"] * 3])
    experts = draw.choice([4, 6, 8, 16, 30, 60, 64, 72, 128, 132, 160, 256, 384, 388, 512, 640])
    groups = (1, 1)
    if method == "DeepSeekV3" and draw.random() < 0.6:
        count = draw.choice([n for n in (1, 2, 4, 8, 12, 16) if experts % n == 0 and experts > n])
        groups = count, draw.randint(1, count)
    most = experts // groups[0] * groups[1]
    top_k = (
        1 if method == "Llama4" else min(most, draw.choice([1, 2, 4, 6, 8, 8, 9, 10, 10, 16, 22]))
    )
    scale = 2.5 if method not in ("TopK", "Llama4") and draw.random() < 0.3 else 1.0
    first = draw.randrange(experts)
    share = (first, draw.randint(1, experts - first)) if draw.random() < 0.4 else None
    tokens = draw.choice([1, 2, 3, 4, 5, 8, 16, 17, 33, 100, 256, 257, 700, 1025, 2500, 5000])
    twists = [draw.choice(["", "", "", "external", "pre-routed", "pre-routed odd-ids"])]
    twists += [t for t in ("out", "quantized", "bf16-logits", "padding") if draw.random() < 0.25]
    return Case(
        f"seed{seed}-{method}-{experts}x{top_k}",
        Rule(method, top_k, groups, scale),
        experts,
        min(tokens, most_tokens),
        draw.choice(formats),
        share,
        twists=" ".join(twists).strip(),
        seed=seed,
    )
