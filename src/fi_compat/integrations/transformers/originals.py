"""Gets float experts back after quantising, so that saving a model writes what was loaded."""

import contextlib
from typing import NamedTuple

import torch
from torch import Tensor

from fi_compat.checkpoints import matrix, names
from fi_compat.checkpoints.tensors import Tensors
from fi_compat.errors import FiCompatError
from fi_compat.integrations.transformers.expert_parallel import ExpertMesh
from fi_compat.models import files
from fi_compat.models.families import Family

_BUDGET = 2**28


class Origin(NamedTuple):
    source: str
    revision: str | None
    layer: int


class Originals:
    """One of a module's two float matrices: where it came from, and checksums to know it by."""

    def __init__(
        self, floats: Tensor, gated: bool, origin: Origin | None, parallel: ExpertMesh | None
    ) -> None:
        mesh = parallel.mesh if parallel else None
        self._rank, self._ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        self.origin, self._gated = origin, gated
        self._shape, self._dtype = floats.shape, floats.dtype
        self._checksums = [_checksum(each) for each in floats]
        self._written: dict[int, Tensor] = {}

    def note(self, experts: range, floats: Tensor) -> None:
        """Keep new values on the host until `drop_written`, so that they read back exactly."""
        for expert, each in zip(experts, floats, strict=True):
            self._written[expert] = each.to("cpu", copy=True)
            self._checksums[expert] = _checksum(each.to(self._dtype))

    def drop_written(self) -> None:
        self._written = {}

    def find(self, experts: range) -> dict[int, Tensor]:
        """Return those of the experts whose floats can still be had, on the host."""
        found = {expert: self._written[expert] for expert in experts if expert in self._written}
        with contextlib.suppress(FiCompatError):  # The checkpoint is gone, or is another one now.
            found |= self._reread([expert for expert in experts if expert not in found])
        return found

    def _reread(self, experts: list[int]) -> dict[int, Tensor]:
        if self.origin is None or not experts:
            return {}
        (count, rows, columns), found = self._shape, {}
        sizes = (columns, rows // 2) if self._gated else (rows, columns)
        folder = files.locate(self.origin.source, self.origin.revision)
        with contextlib.closing(Tensors(folder)) as tensors:
            tensors.budget = _BUDGET
            layer = names.find(tensors, self.origin.layer)
            block = names.Block(tensors, layer, (count * self._ranks, *sizes), Family())
            for expert in experts:
                floats = torch.empty(rows, columns, dtype=self._dtype, device="cpu")
                gate, up, down = block.matrices(self._rank * count + expert)
                sources = (gate, up) if self._gated else (down,)
                for stored, target in zip(sources, floats.chunk(len(sources)), strict=True):
                    name = stored.name(matrix.VALUES, matrix.FLOATS)
                    whole = slice(0, len(target)), slice(0, columns)
                    for down_by, across, band in stored.bands(name, 1, *whole, _BUDGET):
                        target[down_by, across] = band
                if _checksum(floats) == self._checksums[expert]:
                    found[expert] = floats
        return found


def _checksum(floats: Tensor) -> int:
    """The bits' sums by row and by column, each weighted by its place."""
    bits = floats.detach().contiguous().view(torch.int16)
    lines = torch.cat([bits.sum(0), bits.sum(1)])
    return int((lines * torch.arange(1, len(lines) + 1, device=lines.device)).sum())
