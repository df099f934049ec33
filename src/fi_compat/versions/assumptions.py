"""What to assume of a marker for which a build's source gives no answer: whatever is safe.

A defect's own marker needs no entry. `Defect.affects` applies its remedy, and gives no warning.
"""

from fi_compat.features import Features

_ASSUMED = {
    "zero-block-nan": True,
    "two-stage-top-k": True,
    "per-tensor-weights-on-input": True,
    "pdl-always-on": False,
    "fp32-logits-read-as-bf16": False,
    "logits-read-as-given": False,
    "tile-argument-used": False,
    "per-channel-dynamic": False,
    "sm107-module": False,
    "block-swiglu-terms": False,
}


def holds(features: Features, marker: str) -> bool:
    return features.markers.get(marker, _ASSUMED[marker])
