"""A layer from its preparation, which checks, chooses and repacks once, to its call."""

from fi_compat.layer.call import Layer, fp8_moe
from fi_compat.layer.preparation import prepare

__all__ = ["Layer", "fp8_moe", "prepare"]
