"""Layers, formats and GPUs described without tensors: all that the planner needs. No torch."""

from fi_compat.spec.formats import BLOCK, Format
from fi_compat.spec.layer import LayerSpec, parts, round_up
from fi_compat.spec.layouts import Layout
from fi_compat.spec.routing import Routing

__all__ = ["BLOCK", "Format", "LayerSpec", "Layout", "Routing", "parts", "round_up"]
