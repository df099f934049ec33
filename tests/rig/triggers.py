"""For each defect that the rig can show, a call that sets it off; and some that set off none."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from tests.support import problems
from tests.support.cases import CODER, DEEPSEEK, KIMI, LLAMA4, NEXT, QWEN3, SMALL, Case
from tests.support.flashinfer_calls import call_for, packed
from tests.support.oracle import Rule


@dataclass(frozen=True)
class Trigger:
    defect: str | None
    case: Case
    prepare: Callable = lambda case, device: {}
    """Returns inputs for `call_for`."""
    alter: Callable = lambda call: None
    undefined: bool = False
    """The build reads memory that nothing wrote, so how it fails is chance."""
    needs_gpu: bool = False
    hidden_on: tuple = ()
    """Builds that count as having the defect, but on which the rig cannot show it."""

    def ends_by_chance_on(self, version):
        """Up to 256 experts, 0.4.1's DeepSeekV3 kernel sorts 16 slots of which it wrote four.

        The same direct call has been right in one run and a GPU fault in another.
        """
        unwritten = self.case.rule.method == "DeepSeekV3" and self.case.experts <= 256
        return unwritten and version == "0.4.1"

    def is_undefined_on(self, version):
        return self.undefined or self.ends_by_chance_on(version)

    def make(self, device):
        call = call_for(self.case, device, **self.prepare(self.case, device))
        if call.arguments["routing_bias"] is not None and self.defect not in _ABOUT_FP32_BIAS:
            call.arguments["routing_bias"] = call.arguments["routing_bias"].bfloat16()
        self.alter(call)
        return call


_ABOUT_FP32_BIAS = (
    "bias-read-as-bf16",
    "large-bias",
    "grouped-bias-rounded",
    "sigmoid-cancellation",
)


def _layout(name):
    return lambda case, device: {"layout": name}


def _set(**arguments):
    return lambda call: call.arguments.update(arguments)


def _last_experts(case, device):
    arguments = case.rule, case.tokens, case.experts, None, device
    return {"logits": problems.logits_for(*arguments, favour=slice(384, None))}


def _bias(change):
    def prepare(case, device):
        return {"bias": change(problems.bias_for(case.rule, case.experts, device))}

    return prepare


def _shifted(shift, offset=0.0):
    """Logits far below zero, and a bias that decides the choice beyond doubt."""

    def prepare(case, device):
        bias = torch.full((case.experts,), offset, device=device)
        bias[3 : 3 + 16 * case.rule.top_k : 16] += 0.5
        arguments = case.rule, case.tokens, case.experts, bias, device
        return {"bias": bias, "logits": problems.logits_for(*arguments, shift=shift)}

    return prepare


def _near_tie(case, device):
    """Equal logits, and a bias that favours the later experts by less than bf16 can hold."""
    bias = 0.5 + torch.arange(case.experts, device=device) / 2**18
    return {"bias": bias, "logits": torch.zeros(case.tokens, case.experts, device=device)}


def _zero_token(case, device):
    x = problems.activations(case.tokens, case.hidden, device)
    x[3] = 0
    return {"x": x}


def _dead_experts(case, device):
    stored = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    return {"stored": stored.changed(lambda gate_up, *rest: gate_up.view(torch.uint8)[::8].zero_())}


def _duplicate(call):
    call.ids[:, 1] = call.ids[:, 0]
    call.arguments["topk_ids"] = packed(call.ids, call.weights)


def _transposed_scale(call):
    call.arguments["hidden_states_scale"] = call.arguments["hidden_states_scale"].T.contiguous().T


def _output(call):
    call.arguments["output"] = torch.zeros_like(call.values, dtype=torch.bfloat16)


def _replay(call):
    call.arguments["routing_replay_out"] = torch.full_like(call.ids, -1, dtype=torch.int16)


def _trigger(defect, *arguments, **options):
    return defect, Trigger(defect, *arguments, **options)


_OTHER_TABLES = ("0.4.1.dev20251027", "0.5.0", "0.5.2")
_FP4 = SMALL.but(format="nvfp4", hidden=512)
_ROUTED = SMALL.but("pre-routed")
_PLAIN_SIGMOID = Case("sigmoid", Rule("DeepSeekV3", 4, scale=2.5), 64)
TRIGGERS = dict(
    [
        ("deepseek", Trigger(None, DEEPSEEK)),
        ("deepseek-shuffled", Trigger(None, DEEPSEEK, _layout("shuffled"))),
        ("deepseek-blocked", Trigger(None, DEEPSEEK, _layout("shuffled blocked"))),
        ("deepseek-share", Trigger(None, DEEPSEEK.but(share=(64, 64), tokens=40))),
        ("kimi", Trigger(None, KIMI)),
        ("qwen3-next", Trigger(None, NEXT)),
        ("default-routing", Trigger(None, SMALL.but(rule=Rule("Default", 4)))),
        ("top-16", Trigger(None, SMALL.but(rule=Rule("Renormalize", 16)))),
        ("pre-routed", Trigger(None, _ROUTED)),
        ("major-mn", Trigger(None, SMALL, alter=_set(weight_layout=1))),
        _trigger("fp32-logits-read-as-bf16", QWEN3),
        _trigger("two-stage-top-k", CODER, undefined=True),
        _trigger("last-experts-capped", NEXT, _last_experts),
        _trigger("bias-read-as-bf16", DEEPSEEK),
        _trigger("topk-group-ignored", DEEPSEEK.but(rule=Rule("DeepSeekV3", 8, (8, 2), 2.5))),
        _trigger(
            "score-floor",
            _PLAIN_SIGMOID,
            _bias(lambda bias: (bias - 2).bfloat16().float()),
            undefined=True,
        ),
        # Its defect reads unwritten shared memory, which has so far held harmless values.
        (
            "ungrouped-unwritten-slots",
            Trigger(None, KIMI.but(rule=Rule("DeepSeekV3", 6, scale=2.5))),
        ),
        _trigger("grouped-sigmoid-nan", DEEPSEEK, _shifted(-20)),
        _trigger("ungrouped-sigmoid-nan", _PLAIN_SIGMOID, _shifted(-20)),
        _trigger("sigmoid-cancellation", _PLAIN_SIGMOID, _shifted(-8, offset=4096.0)),
        _trigger("minimax-scale-ignored", SMALL.but(rule=Rule("MiniMax2", 4, scale=2.5))),
        _trigger("scale-ignored", SMALL.but(rule=Rule("Renormalize", 4, scale=2.5))),
        _trigger("missing-tier-unreported", NEXT.but(rule=Rule("TopK", 10)), undefined=True),
        _trigger("duplicate-ids-dropped", _ROUTED, alter=_duplicate),
        _trigger(
            "null-bias",
            _PLAIN_SIGMOID,
            _bias(torch.zeros_like),
            _set(routing_bias=None),
            undefined=True,
        ),
        _trigger("large-bias", DEEPSEEK, _shifted(-18, offset=12.0)),
        _trigger("grouped-bias-rounded", DEEPSEEK, _near_tie),
        _trigger("sigmoid-through-tanh", _PLAIN_SIGMOID, _shifted(-14)),
        _trigger("per-tensor-weights-on-input", DEEPSEEK.but(format="static", hidden=512)),
        _trigger("per-tensor-hidden-size", LLAMA4.but(hidden=256), hidden_on=_OTHER_TABLES),
        _trigger("replay-not-written", SMALL, alter=_replay),
        _trigger("llama4-replay-not-written", LLAMA4.but("bf16-logits"), alter=_replay),
        _trigger("per-tensor-arity", _PLAIN_SIGMOID.but(format="static")),
        _trigger("activation-type-needs-enum", SMALL.but(format="static")),
        _trigger("llama4-weight-twice", LLAMA4.but("bf16-logits")),
        ("fp4", Trigger(None, _FP4.but("bf16-logits"))),
        _trigger("fp4-logits-misread", _FP4),
        _trigger("zero-block-nan", _PLAIN_SIGMOID, _zero_token),
        ("zero-block-nan-dead-expert", Trigger("zero-block-nan", _PLAIN_SIGMOID, _dead_experts)),
        _trigger(
            "int32-overflow",
            Case("long", Rule("DeepSeekV3", 8), 12, tokens=17_000, hidden=128, inner=8192),
            undefined=True,
            needs_gpu=True,
        ),
        _trigger("no-tokens", _PLAIN_SIGMOID.but(tokens=0), undefined=True),
        _trigger("unchecked-strides", _PLAIN_SIGMOID, alter=_transposed_scale),
        _trigger("output-not-written", _ROUTED, alter=_output),
        _trigger("unfinalized-weights-mislabelled", SMALL, alter=_set(do_finalize=False)),
    ]
)
