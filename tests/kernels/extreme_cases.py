"""Values far from 1, at which a kernel's shortcuts in arithmetic could give out."""

import torch

import fi_compat as fc
from tests.support import cases, oracle, problems

SMALL = cases.SMALL.but(experts=4, rule=oracle.Rule("Renormalize", 2), tokens=3, hidden=128)
# The intermediate values are about the square of the size: 2^-120 and 2^100 at the ends.
SIZES = [
    (SMALL.but(format=format, tokens=1, inner=32), size)
    for format, size in [("mxfp4", 1e8), ("nvfp4", 2.0**50), ("mxfp4", 2.0**-60)]
]
ALL_SIZES = SIZES + [
    (SMALL.but(format=format, tokens=tokens), size)
    for format in ("block", "per-channel", *problems.MICROSCALED)
    for tokens in (1, 40)
    for size in (2.0**-45, 1e8, 2.0**50)
]
GATES = [
    (SMALL.but(format=format, tokens=tokens), gate)
    for format in ("block", "per-channel")
    for tokens in (1, 40)
    for gate in (-8, -14, -16, -40)
] + [
    (SMALL.but(activation=cases.GEGLU), -5.3),
    (SMALL.but(activation=oracle.Activation(alpha=1.702)), -10),
]


def _check(case, weights, dense, x, activation):
    """The oracle's measure has a floor, so both results are first brought to about 1."""
    layer = fc.prepare(weights, problems.router_for(case.rule), "triton", self_check=False)
    logits = problems.logits_for(case.rule, case.tokens, case.experts, device=x.device)
    chosen, ids, _ = oracle.route(case.rule, logits)
    expected = oracle.experts(x, *dense, ids, chosen, activation=activation).double()
    got, largest = fc.fp8_moe(x, layer, router_logits=logits), expected.abs().max()
    oracle.assert_right(got.double() / largest, expected / largest)
    return got


def check_input_of_size(case, size, device):
    stored = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    x = problems.activations(case.tokens, case.hidden, device) * size
    _check(case, stored.weights(), stored.dense, x, case.activation)


def _without_cancellation(activation):
    def geglu(first):
        gate, up = first.chunk(2, -1)
        return up * gate * (2 * (2 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).sigmoid()

    return geglu if activation.name == "GeGLU" else activation


def check_gates_near(case, gate, device):
    """Each gate is minus its scale: all its weights are -1, and the input adds up to 1."""

    def lower_the_gates(gate_up, scale, *down):
        gate_up[:, : case.inner] = -1
        of_gates = scale.chunk(2, 1)[0]
        of_gates.copy_(-gate * (1 + torch.rand(of_gates.shape, generator=random) / 50))

    random = problems.generator(0)
    stored = problems.experts(case.experts, case.hidden, case.inner, case.format, device)
    stored = stored.changed(lower_the_gates).with_activation(case.activation)
    x = torch.full((case.tokens, case.hidden), 1 / case.hidden, dtype=torch.bfloat16, device=device)
    x[1::3] /= 32  # Ordinary rows lie among them.
    return _check(case, stored.weights(), stored.dense, x, _without_cancellation(case.activation))


def check_one_sign(case, device):
    """Tensor cores cut off each FP8 product's low bits, and here those errors all add up."""

    def drop_the_signs(gate_up, scale, *down):
        gate_up.view(torch.uint8).bitwise_and_(0x7F)

    stored = problems.experts(case.experts, 16_384, case.inner, case.format, device)
    stored = stored.changed(drop_the_signs)
    x = problems.activations(case.tokens, 16_384, device).abs()
    return _check(case, stored.weights(), stored.dense, x, case.activation)
