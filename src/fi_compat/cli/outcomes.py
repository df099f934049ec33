"""How every command words a plan, and the outcome of a direct call."""

from fi_compat.plan import Choice

WORDS = {
    "right": "right",
    "rare": "wrong on rare input",
    "hangs": "can hang",
    "wrong": "wrong, with no error",
    "raises": "raises",
}


def way(chosen: Choice) -> str:
    """Such as `trtllm external, 2 calls`."""
    if chosen.assessment.from_logits is None:
        return chosen.backend or "no backend"
    calls = chosen.assessment.from_logits.calls
    return f"{chosen.backend} {chosen.routing}" + f", {calls} calls" * (calls > 1)
