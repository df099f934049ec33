"""The backends, in the order in which `auto` prefers them."""

from fi_compat.backends.base import Backend
from fi_compat.backends.reference.support import ReferenceBackend
from fi_compat.backends.triton.support import TritonBackend
from fi_compat.backends.trtllm.support import TrtllmBackend
from fi_compat.errors import unknown_name

REFERENCE = ReferenceBackend()
BACKENDS: dict[str, Backend] = {
    each.name: each for each in (TrtllmBackend(), TritonBackend(), REFERENCE)
}


def allowed(name: str) -> list[Backend]:
    """The backends that a user's `backend=` leaves open."""
    if name not in ("auto", *BACKENDS):
        raise unknown_name("backend", name, ("auto", *BACKENDS))
    return [each for each in BACKENDS.values() if name in ("auto", each.name)]
