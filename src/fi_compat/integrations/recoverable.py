"""A prepared layer that can give its weights back, without keeping a second copy of them."""

import dataclasses

import torch
from torch import Tensor

from fi_compat.backends import layouts
from fi_compat.layer import prepare
from fi_compat.routers import Router
from fi_compat.spec import FLASHINFER_BLOCK, FLASHINFER_PER_TENSOR, Layout
from fi_compat.weights import Weights

_LAYOUTS = (Layout(), FLASHINFER_BLOCK, FLASHINFER_PER_TENSOR)


class RecoverableLayer:
    def __init__(self, weights: Weights, router: Router, backend: str) -> None:
        self.layer = prepare(weights, router, backend)
        self._kind = type(weights)
        self._fields = {
            each.name: getattr(weights, each.name) for each in dataclasses.fields(weights)
        }
        self._gate_up = _Repacked(self._fields.pop("gate_up"), self.layer._pack.w1, gated=True)
        self._down = _Repacked(self._fields.pop("down"), self.layer._pack.w2, gated=False)

    def weights(self) -> Weights:
        """Return what the layer was prepared from, bit for bit."""
        return self._kind(gate_up=self._gate_up.undo(), down=self._down.undo(), **self._fields)


class _Repacked:
    """Each expert is read back once. One that a workaround altered is kept, on the host."""

    def __init__(self, original: Tensor, packed: Tensor, gated: bool) -> None:
        self._packed, self._gated, self._shape = packed, gated, original.shape
        self._same = packed.data_ptr() == original.data_ptr()
        self._sources: list[Layout | Tensor] = []
        for expert, matrix in enumerate(() if self._same else original.view(torch.uint8)):
            # The last layout that fitted comes first, to spare trying the others.
            recent = [each for each in self._sources[-1:] if isinstance(each, Layout)]
            fitting = (
                layout
                for layout in (*recent, *_LAYOUTS)
                if packed.shape[1] % (layout.shuffle or 1) == 0
                and torch.equal(self._read(expert, layout), matrix)
            )
            self._sources.append(next(fitting, None) or matrix.to("cpu", copy=True))

    def undo(self) -> Tensor:
        if self._same:
            return self._packed
        original = self._packed.new_empty(self._shape, dtype=torch.uint8)
        for expert, source in enumerate(self._sources):
            original[expert] = self._read(expert, source) if isinstance(source, Layout) else source
        return original.view(self._packed.dtype)

    def _read(self, expert: int, layout: Layout) -> Tensor:
        _, rows, columns = self._shape
        padded = layouts.read(self._packed[expert], layout, self._gated).view(torch.uint8)
        halves = padded.view(1 + self._gated, -1, padded.shape[1])
        return halves[:, : rows // len(halves), :columns].flatten(0, 1)
