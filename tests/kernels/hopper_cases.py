"""Cases for each way in which the Hopper kernel cuts up its work."""

from tests.support import cases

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
]
