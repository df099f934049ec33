"""The tensors that the triton backend's kernels read and write in one call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.numerics import fp8
from fi_compat.spec import LayerSpec
from fi_compat.tensors import Batch, ExpertTensors, Projection, present, scale_factors
from fi_compat.tensors.scale_factors import Scales, Terms


class Operands(NamedTuple):
    tensors: ExpertTensors
    """Of each projection, kernels read only `values` and `scale`. The rest is in the next two."""
    scales: Scales
    """In fp32, with the expert as the first axis. For a microscaled format, the global ones."""
    terms: Terms
    batch: Batch
    out: Tensor

    @classmethod
    def of(
        cls, spec: LayerSpec, tensors: ExpertTensors, batch: Batch, out: Tensor, needs_scale: bool
    ) -> "Operands":
        """This does all of a call's PyTorch arithmetic. Overlapping kernels would not wait for any
        that came between them.

        With `needs_scale`, FP8 input that has no scale is given one.
        """
        scales: Scales
        # For whole matrices, `fp32_scales` would only add axes, which takes the host time.
        if spec.format.is_microscaled or tensors.first.scale is None:
            scales = scale_factors.global_scales(tensors, spec)
        else:
            scales = scale_factors.fp32_scales(tensors, spec)
        if needs_scale and batch.x_scale is None and batch.x.dtype == fp8.DTYPE:
            batch = batch._replace(x_scale=out.new_ones((1, 1), dtype=torch.float32))
        return cls(tensors, scales, scale_factors.terms(tensors, spec), batch, out)

    def flat(self) -> tuple[Tensor | None, ...]:
        (first, second, *of_router), scales, terms, batch, out = self
        return *first[:2], *second[:2], *of_router, *scales, *terms, *batch, out

    @classmethod
    def from_flat(cls, flat: Sequence[Tensor | None]) -> "Operands":
        rest = iter(flat)
        first, second = (Projection(present(next(rest)), next(rest)) for _ in range(2))
        return cls(
            ExpertTensors(first, second, next(rest), next(rest)),
            (next(rest), next(rest), next(rest)),
            Terms._make(next(rest) for _ in Terms._fields),
            Batch._make(next(rest) for _ in Batch._fields),
            present(next(rest)),
        )
