"""Loads one MoE layer, or one rank's share of it, from a safetensors checkpoint."""

from fi_compat.checkpoints.loading import load_layer

__all__ = ["load_layer"]
