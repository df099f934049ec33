"""What the command and its worker say to each other. Imports no torch."""

from typing import Literal, NamedTuple

from fi_compat.features import Features
from fi_compat.spec import LayerSpec
from fi_compat.spec.gpus import Gpu
from fi_compat.spec.sharding import Ranks

DIRECT = "direct"
"""In place of a backend's name: FlashInfer's function, called without fi_compat's remedies."""
DROP_IN = "drop-in"
"""In place of a backend's name: `fi_compat.fused_moe`, on whichever backend it chooses."""


class Model(NamedTuple):
    name: str
    spec: LayerSpec
    layer: int | None = None
    """The layer to load from the checkpoint `name`. None: random weights."""


class Task(NamedTuple):
    """Answered by a `Step` before each part of the work, any `Measure`s, and one `End`."""

    model: Model
    ranks: Ranks
    backend: str
    routing: str
    tokens: tuple[int, ...]
    autotune: bool
    is_named: bool = False
    """The user asked for this routing, so it runs even where the default would leave it."""


class Machine(NamedTuple):
    """The worker's first message."""

    build: Features
    gpu: Gpu | None


class Step(NamedTuple):
    name: str


class Measure(NamedTuple):
    input: str
    tokens: int
    error: float
    row_error: float
    ok: bool
    seconds: float | None
    defect: str | None = None
    """The known defect that this input sets off, where a named routing keeps it."""


class End(NamedTuple):
    outcome: Literal["ran", "unusable", "error", "crash", "timeout", "bad input"]
    details: tuple[str, ...] = ()
    """Of a task that ran, its plan's caveats. Otherwise why it did not."""
    chosen: tuple[str, str] | None = None
    """The backend and routing that the drop-in functions took."""
