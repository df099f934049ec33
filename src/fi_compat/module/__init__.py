"""`Experts`: a layer as an `nn.Module`, whose parameters write through to the kernels' weights."""

from fi_compat.module.experts import Experts

__all__ = ["Experts"]
