"""Cases for each way in which the Hopper kernel cuts up its work."""

from tests.support import cases, oracle

_SMALL = cases.SMALL
HOPPER_CASES = [
    # Narrow tiles only, with an odd number of blocks in both GEMMs.
    _SMALL.but(tokens=40, hidden=384, inner=384),
    _SMALL.but("padding fp16", tokens=150, hidden=1152, inner=256),
    # One step in both GEMMs, and two rounds in the second.
    _SMALL.but(tokens=1500, hidden=128),
    _SMALL.but("quantized", tokens=600, hidden=640),
    # Wide tiles, and then a narrow one.
    _SMALL.but(tokens=3000, hidden=1152, inner=384),
    _SMALL.but("padding", tokens=1500),
    _SMALL.but("quantized ready out", tokens=1100, inner=256),
    _SMALL.but("pre-routed odd-ids quantized", tokens=1500, share=(8, 8)),
    # One expert has several bands of tiles, of which the last is short.
    _SMALL.but("one-expert", tokens=4700, inner=384),
    # A token's duplicate choices are not merged, so one queue is longer than the batch.
    _SMALL.but("pre-routed one-expert weight-on-input", tokens=300),
    cases.LLAMA4.but("padding", tokens=1500, format="block"),
    # The most experts that it takes, and the fewest.
    _SMALL.but(tokens=200, experts=1024),
    _SMALL.but("pre-routed one-expert", tokens=200, share=(5, 1)),
    # Sorted input.
    _SMALL.but(tokens=700, experts=8, inner=1152),
    _SMALL.but("padding quantized", tokens=600, experts=8, share=(2, 3), hidden=2176, inner=1024),
    cases.LLAMA4.but(tokens=600, experts=4, format="block", inner=1024),
    _SMALL.but("pre-routed odd-ids fp16 out", tokens=700, experts=8, share=(2, 3), inner=1024),
]

_BIASED_RELU2 = oracle.Activation("ReLU2", biased=True)
_EIGHT = _SMALL.but(experts=8)
# Each activation and kind of scale, and each edge at which a matrix can end.
FP8_VARIANTS = [
    _SMALL.but("padding", tokens=300, inner=256, activation=cases.CLAMPED),
    _SMALL.but(tokens=150, activation=cases.STEP),
    _SMALL.but("quantized", tokens=1500, hidden=384, inner=384, activation=cases.GPT_OSS),
    _SMALL.but("padding", tokens=150, inner=384, activation=cases.RELU2),
    _EIGHT.but(tokens=600, inner=1152, activation=cases.GEGLU),
    # Sums that are set aside once, twice, and not at all.
    _SMALL.but("padding fp16", tokens=300, format="per-tensor", hidden=1152, inner=256),
    _SMALL.but("quantized", tokens=1500, format="static", hidden=2064, inner=176),
    _SMALL.but("pre-routed odd-ids quantized", tokens=300, format="per-channel", hidden=1024),
    _SMALL.but("padding", tokens=40, format="per-channel", hidden=656, inner=48, share=(3, 9)),
    _SMALL.but(tokens=1500, format="per-channel", hidden=352, inner=400, activation=cases.GPT_OSS),
    _SMALL.but("quantized", tokens=700, format="static", inner=336, activation=cases.RELU2),
    cases.LLAMA4.but(
        "padding", tokens=300, format="per-channel", inner=144, activation=_BIASED_RELU2
    ),
    # Sorted input.
    _EIGHT.but("padding", tokens=600, format="per-channel", hidden=1200, inner=1040),
    _EIGHT.but("quantized", tokens=600, format="static", inner=1088, activation=cases.RELU2),
]
FP4_VARIANTS = [
    # Short tiles. A row of scales starts at every place in a word, or at every second.
    _SMALL.but(
        "padding", tokens=40, format="mxfp4", hidden=1184, inner=96, activation=cases.GPT_OSS
    ),
    _SMALL.but("fp16", tokens=130, format="nvfp4", hidden=352, inner=672, activation=cases.STEP),
    _SMALL.but("one-expert quantized", tokens=130, format="mxfp4", hidden=1024, inner=256),
    cases.LLAMA4.but("padding", tokens=70, format="nvfp4", inner=288, activation=_BIASED_RELU2),
    _SMALL.but("pre-routed odd-ids", tokens=100, format="nvfp4", share=(8, 8)),
    # Long tiles, of every length, and several bands of them.
    *(
        _SMALL.but(
            twists, tokens=n, format="mxfp4", hidden=2880, inner=352, activation=cases.GPT_OSS
        )
        for n, twists in [(200, ""), (450, "padding"), (700, ""), (950, ""), (1500, "one-expert")]
    ),
    _SMALL.but(
        "padding", tokens=700, format="nvfp4", hidden=640, inner=384, activation=cases.GEGLU
    ),
    _SMALL.but(tokens=1100, format="mxfp4", hidden=1152, inner=160, activation=cases.RELU2),
    # The queues lie under all of the results, and are too large for them.
    *(_SMALL.but(tokens=900, format="nvfp4", hidden=128, experts=n) for n in (256, 512)),
]
VARIANTS = FP8_VARIANTS + FP4_VARIANTS
