"""Shows the tensors of an `Experts` as those that the transformers module had."""

import torch
from torch import Tensor

from fi_compat.errors import UnsupportedError
from fi_compat.integrations.transformers import modules
from fi_compat.integrations.transformers.originals import Originals
from fi_compat.module import Experts
from fi_compat.numerics import codecs
from fi_compat.spec import Format
from fi_compat.weights import KINDS, tensors_of


class Stored:
    """A tensor of an FP8 checkpoint. Only a scale's type may differ from what `Experts` holds."""

    def __init__(self, experts: Experts, name: str, dtype: torch.dtype) -> None:
        self.experts, self.dtype, self._name = experts, dtype, name
        self.version = 0
        self.is_closed = False

    def read(self, rows: slice) -> Tensor:
        values = self._part(self._name, rows).clone()
        if values.itemsize > 1:  # A block's fp32 scale may have been stored as E8M0.
            values = values.to(torch.float8_e8m0fnu if self.dtype.itemsize == 1 else self.dtype)
        return values.view(self.dtype)

    def write(self, rows: slice, values: Tensor) -> None:
        if self.is_closed:
            raise UnsupportedError(
                "This tensor is from a state dict taken while fi_compat ran these experts, and "
                "no longer reaches the model. Take the state dict again."
            )
        self._store(rows, values)
        self.version += 1

    def _store(self, rows: slice, values: Tensor) -> None:
        target = self._part(self._name, rows)
        target.copy_(
            values.view(target.dtype) if target.itemsize == 1 else modules.as_float(values)
        )

    def _part(self, name: str, rows: slice) -> Tensor:
        whole = self.experts.get_parameter(name)
        return (whole if whole.ndim else whole[None])[rows]


class Quantised(Stored):
    """A matrix of a float checkpoint. What is written to it is quantised at once."""

    def __init__(
        self, experts: Experts, name: str, dtype: torch.dtype, format: Format, originals: Originals
    ) -> None:
        super().__init__(experts, name, dtype)
        self.originals, self._format = originals, format

    def read(self, rows: slice) -> Tensor:
        numbers = range(len(self.experts.get_parameter(self._name)))[rows]
        found, whole = self.originals.find(numbers), self.experts.get_parameter(self._name)
        floats = torch.empty((len(numbers), *whole.shape[1:]), dtype=self.dtype, device="cpu")
        for place, expert in enumerate(numbers):
            floats[place] = found.pop(expert) if expert in found else self._rounded(expert)
        return floats

    def _rounded(self, expert: int) -> Tensor:
        """The values that it runs with, which stand for the floats only if the user says so."""
        if origin := self.originals.origin:
            raise UnsupportedError(
                f"fi_compat holds layer {origin.layer}'s experts only in FP8, and {origin.folder} "
                "no longer has the floats that they were loaded from. Put that checkpoint back. "
                "Or, to go on with the FP8-rounded values, first call "
                "fi_compat.integrations.transformers.discard_floats(model)."
            )
        names = self._name, f"{self._name}_scale"
        values, tiles = (self.experts.get_parameter(name)[expert].clone() for name in names)
        return codecs.dequantize(self._format, values, tiles.reshape((*tiles.shape, 1, 1)[:2]))

    def _store(self, rows: slice, values: Tensor) -> None:
        """The scales go first: if the floats hold NaN, they are refused, and nothing changes."""
        names = "gate_up", "down"
        gate_up, down = (self.experts.get_parameter(name) for name in names)
        given = values.to(down.device)
        floats = [
            given if name == self._name else given.new_zeros(()).expand(len(given), *like.shape[1:])
            for name, like in zip(names, (gate_up, down), strict=True)
        ]
        quantized = tensors_of(getattr(KINDS[self._format], "quantize")(*floats))  # noqa: B009
        for name in f"{self._name}_scale", self._name:
            self._part(name, rows).copy_(quantized[name])
        self.originals.note(range(len(down))[rows], values)
