"""How often the self-check condemns a sound layer, and how often it misses a planted defect.

python -m tests.rig.alarms [SOUND] [DEFECTIVE] [VERSION] [LEVEL] exits 1 if it did either.

The layers are small, which makes their rounding errors vary most.
"""

import collections
import random
import sys
import warnings
from unittest import mock

import torch

import fi_compat as fc
from fi_compat.layer import self_check
from tests.rig import seams
from tests.rig.matrix import PINS
from tests.support import dense, problems
from tests.support.oracle import Rule

UNLUCKY = (66, 263, 264, 340, 391, 461, 922)
"""Seeds whose first six tokens miss the tolerance on 0.7.8's model."""
_RULES = Rule("Renormalize", 1), Rule("Renormalize", 4), Rule("DeepSeekV3", 2, (4, 2), 2.5)
_FORMATS = *["block"] * 10, "per-tensor", "static", "per-channel", "mxfp8", "nvfp4", "mxfp4"


def _where(is_meant, change):
    def spoil(value):
        is_hit = isinstance(value, torch.Tensor) and is_meant(value)
        return change(value).contiguous() if is_hit else value

    return spoil


def _is_logits(value):
    """Only the caller's own logits are [T, 32], so a hand-over escapes a defect in them."""
    return value.ndim == 2 and value.shape[1] == 32


def _is_first_scale(value):
    return value.shape == (32, 2, 2)


def _is_first_matrix(value):
    """In BlockMajorK, or on the builds that cannot tune that, in MajorK."""
    return value.shape in ((32, 2, 256, 128), (32, 256, 256))


def _bytes_rolled(dimension):
    return lambda value: value.view(torch.uint8).roll(1, dimension).view(value.dtype)


def _first_token_lost(value):
    return torch.cat([-value[:1], value[1:]])


# For a layer of 32 experts, top-4, in block FP8 of 256 x 128.
DEFECTS = {
    "reversed logits": _where(_is_logits, lambda logits: logits.flip(1)),
    "logits of the next token": _where(_is_logits, lambda logits: logits.roll(1, 0)),
    "one token's logits": _where(_is_logits, _first_token_lost),
    "logits of long batches": _where(_is_logits, lambda v: v.flip(1) if len(v) > 100 else v),
    "logits of the widest tile": _where(_is_logits, lambda v: v.flip(1) if len(v) > 512 else v),
    "swapped scales": _where(_is_first_scale, lambda scales: scales.flip(1)),
    "scales of the next expert": _where(_is_first_scale, lambda scales: scales.roll(1, 0)),
    "scales 5% too large": _where(_is_first_scale, lambda scales: 1.05 * scales),
    "weights of the next expert": _where(_is_first_matrix, _bytes_rolled(0)),
    "rows off by one": _where(_is_first_matrix, _bytes_rolled(-2)),
}


def planted(module, spoil):
    """Make the native module alter a call's arguments, as a new silent defect would."""

    class Spoiled:
        def __getattr__(self, name):
            function = getattr(module, name)
            return lambda *arguments: function(*map(spoil, arguments))

    return Spoiled()


def _weights(seed, count, hidden, format, device):
    """Normal values, of a size that differs by expert and by block of rows."""
    generator = problems.generator(seed)

    def matrices(rows, columns):
        sizes = 0.5 + torch.rand(count, rows // 128, 1, 1, generator=generator)
        values = torch.randn(count, rows // 128, 128, columns, generator=generator) * sizes
        return (values.flatten(1, 2) / columns**0.5).to(device)

    gate_up, down = matrices(256, hidden), matrices(hidden, 128)
    if format == "nvfp4":
        return fc.Nvfp4Weights.quantize(
            gate_up, down, sample=problems.activations(64, hidden, device)
        )
    made = dense.KINDS["per-tensor" if format == "static" else format].quantize(gate_up, down)
    if format != "static":
        return made
    inputs, inner = (torch.tensor(each / 448, device=device) for each in (8.0, 40.0))
    tensors = made.gate_up, made.gate_up_scale, made.down, made.down_scale
    return fc.PerTensorFp8Weights(*tensors, input_scale=inputs, down_input_scale=inner)


def _outcome(weights, router):
    try:
        layer = fc.prepare(weights, router, "trtllm", self_check=True)
    except fc.UnsupportedError as error:
        if "the self-check failed" not in str(error):
            raise
        return "failed"
    return "inconclusive" if layer._bound.awaits_check else "passed"


def run(rig, sound=(), defective=()):
    counts, comparison = collections.Counter(), self_check.Comparison
    formats = [each for each in _FORMATS if PINS[rig.version].has(each)]
    for seed in sound:
        draw = random.Random(seed)
        rule, format = draw.choice(_RULES), draw.choice(formats)
        weights = _weights(seed, 8, draw.choice([128, 256]), format, rig.device)
        router = problems.router_for(rule, problems.bias_for(rule, 8, rig.device))
        again = comparison._look_again
        with mock.patch.object(comparison, "_look_again", autospec=True, side_effect=again) as spy:
            outcome = _outcome(weights, router)
        counts[outcome] += 1
        counts["looked at twice"] += spy.called
        if spy.called or outcome != "passed":
            print(f"seed {seed}, {format}: {outcome}", flush=True)
    for seed in defective:
        name, spoil = [*DEFECTS.items()][seed % len(DEFECTS)]
        with mock.patch.object(rig.native, "module", planted(rig.native.module, spoil)):
            outcome = _outcome(_weights(seed, 32, 256, "block", rig.device), fc.SoftmaxRouter(4))
        counts["caught" if outcome == "failed" else f"missed: {name}"] += 1
    return counts


def main(sound=20_000, defective=500, version="0.7.8", level="python"):
    warnings.simplefilter("ignore", fc.FiCompatWarning)
    counts = run(seams.install(version, level), range(int(sound)), range(int(defective)))
    print(*(f"{count:7} {outcome}" for outcome, count in counts.items()), sep="\n")
    return int(counts["failed"] > 0 or counts["caught"] < int(defective))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
