"""What a backend runs on: a layer's tensors and one batch, their layouts and their scales."""

from fi_compat.tensors.batch import Batch, hidden_size
from fi_compat.tensors.experts import ExpertTensors, Projection, as_stored, present
from fi_compat.tensors.memory import is_capturing, is_plain, may_overlap, on_device

__all__ = [
    "Batch",
    "ExpertTensors",
    "Projection",
    "as_stored",
    "hidden_size",
    "is_capturing",
    "is_plain",
    "may_overlap",
    "on_device",
    "present",
]
