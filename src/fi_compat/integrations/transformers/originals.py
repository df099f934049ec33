"""Gets float experts back after quantising, so that saving a model writes what was loaded."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.checkpoints import matrix, names
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import FiCompatError, InputError, warn_once
from fi_compat.integrations.transformers.expert_parallel import ExpertMesh
from fi_compat.models import files
from fi_compat.numerics import codecs
from fi_compat.weights import Weights, format_of, sizes_of

_BUDGET = 2**28


class Origin(NamedTuple):
    source: str
    revision: str | None
    layer: int


class Originals:
    """Holds no weights: only where they came from, and checksums to know them by."""

    def __init__(
        self, gate_up: Tensor, down: Tensor, origin: Origin | None, parallel: ExpertMesh | None
    ) -> None:
        mesh = parallel.mesh if parallel else None
        self._rank, self._ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        self._origin, self._dtype = origin, down.dtype
        self._checksums = _checksums(gate_up, down)

    def restore(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """Return `gate_up` and `down` on the host: the checkpoint's, or else dequantised."""
        try:
            return self._reread(*sizes_of(weights))
        except FiCompatError:
            source = self._origin.source if self._origin else "a checkpoint"
            warn_once(
                f"The unquantised experts cannot be read again from {source}, so this model's "
                "experts now hold the FP8-rounded values that it runs with. To keep full "
                'precision, change and save a model that has experts_implementation="eager".'
            )
        return (
            _dequantized(weights, weights.gate_up, weights.gate_up_scale, self._dtype),
            _dequantized(weights, weights.down, weights.down_scale, self._dtype),
        )

    def _reread(self, experts: int, hidden: int, inner: int) -> tuple[Tensor, Tensor]:
        if self._origin is None:
            raise InputError("The model did not come from from_pretrained.")
        gate_up = torch.empty(experts, 2 * inner, hidden, dtype=self._dtype, device="cpu")
        down = gate_up.new_empty(experts, hidden, inner)
        folder = files.locate(self._origin.source, self._origin.revision)
        with contextlib.closing(Tensors(folder)) as tensors:
            tensors.budget = _BUDGET
            block = names.Block(tensors, self._origin.layer, experts * self._ranks, hidden, inner)
            for expert in range(experts):
                targets = *gate_up[expert].chunk(2), down[expert]
                sources = block.matrices(self._rank * experts + expert)
                for stored, target in zip(sources, targets, strict=True):
                    name = stored.name(matrix.VALUES, matrix.FLOATS)
                    whole = slice(0, len(target)), slice(0, target.shape[1])
                    for rows, columns, band in stored.bands(name, 1, *whole, _BUDGET):
                        target[rows, columns] = band
        if not torch.equal(_checksums(gate_up, down), self._checksums):
            raise InputError("The checkpoint does not hold the weights that were quantised.")
        return gate_up, down


def _checksums(gate_up: Tensor, down: Tensor) -> Tensor:
    """Per matrix, the bits' sums by row and by column, each weighted by its place."""
    sums = []
    for each in (*gate_up.detach(), *down.detach()):
        bits = each.contiguous().view(torch.int16)
        lines = torch.cat([bits.sum(0), bits.sum(1)])
        sums.append((lines * torch.arange(1, len(lines) + 1, device=lines.device)).sum())
    return torch.stack(sums).cpu()


def _dequantized(weights: Weights, values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    result = torch.empty(values.shape, dtype=dtype, device="cpu")
    for expert, tiles in enumerate(scales.reshape((*scales.shape, 1, 1)[:3])):
        result[expert] = codecs.dequantize(format_of(weights), values[expert], tiles)
    return result
