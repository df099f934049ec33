"""Gets float experts back after quantising, so that saving a model writes what was loaded."""

import contextlib
from pathlib import Path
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
    folder: str
    layer: int
    is_fresh: bool = False
    """The experts have only just been loaded, so nothing can have changed some of them."""


class Originals:
    """One of a module's two float matrices.

    An expert that the checkpoint holds is known by its checksum, and any other is kept on the host.
    """

    def __init__(
        self, floats: Tensor, gated: bool, origin: Origin | None, parallel: ExpertMesh | None
    ) -> None:
        mesh = parallel.mesh if parallel else None
        self._rank, self._ranks = (0, 1) if mesh is None else (mesh.get_local_rank(), mesh.size())
        self.origin, self._gated = origin, gated
        self._shape, self._dtype = floats.shape, floats.dtype
        self._checksums = [_checksum(each) for each in floats]
        self.are_discarded = False
        everyone = range(len(floats))
        is_on_disk = origin is not None and origin.is_fresh and self._reread([0])
        on_disk = everyone if is_on_disk else self._reread([*everyone]).keys()
        self._kept = {n: floats[n].to("cpu", copy=True) for n in everyone if n not in on_disk}

    def note(self, experts: range, floats: Tensor) -> None:
        for expert, each in zip(experts, floats, strict=True):
            self._kept[expert] = each.to("cpu", copy=True)

    def discard(self) -> None:
        self.are_discarded, self.origin, self._kept = True, None, {}

    def find(self, experts: range) -> dict[int, Tensor]:
        """Return those of the experts whose floats can still be had, on the host."""
        kept = {expert: self._kept[expert] for expert in experts if expert in self._kept}
        return kept | self._reread([expert for expert in experts if expert not in kept])

    def _reread(self, experts: list[int]) -> dict[int, Tensor]:
        if self.origin is None or not experts:
            return {}
        (count, rows, columns), found = self._shape, {}
        sizes = (columns, rows // 2) if self._gated else (rows, columns)
        folder = files.Folder(Path(self.origin.folder, files.CONFIG))
        # The checkpoint may be gone, or be another one now, or be in a form that we do not read.
        with contextlib.suppress(FiCompatError), contextlib.closing(Tensors(folder)) as tensors:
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
