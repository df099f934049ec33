"""What every weight format shares."""

import dataclasses
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fi_compat import checks
from fi_compat.errors import InputError
from fi_compat.spec import Format


@dataclass(frozen=True, eq=False, repr=False)
class Weights:
    """`gate_up` is [E, 2I, H] with the gate first, `down` is [E, H, I], and scales multiply.

    One rank's share of the experts also gives the layer's `num_experts` and its `expert_offset`.
    """

    gate_up: Tensor
    gate_up_scale: Tensor
    down: Tensor
    down_scale: Tensor
    _: KW_ONLY
    num_experts: int | None = None
    expert_offset: int = 0

    _format: ClassVar[Format]

    def __post_init__(self) -> None:
        check_pair(self.gate_up, self.down, checks.FP8)
        offset = checks.integer("expert_offset", self.expert_offset, least=0)
        local = len(self.gate_up)
        total = local if self.num_experts is None else self.num_experts
        total = checks.integer("num_experts", total, least=1)
        if offset + local > total:
            raise InputError(
                f"expert_offset={offset} and these {local} experts reach past num_experts={total}. "
                "Set num_experts to the whole layer's count."
            )
        object.__setattr__(self, "num_experts", total)
        for name, scale in self._scales().items():
            checks.tensor(name, scale, checks.FLOATS, device=self.gate_up.device)
        self._check_scale_shapes()

    def _check_scale_shapes(self) -> None:
        raise NotImplementedError

    def _scales(self) -> dict[str, Tensor]:
        """The scale arguments that were given."""
        fields = (field for field in dataclasses.fields(self) if field.name.endswith("_scale"))
        return {
            field.name: getattr(self, field.name)
            for field in fields
            if not (field.default is None and getattr(self, field.name) is None)
        }

    def _sizes(self) -> tuple[int, int, int]:
        """Local experts, hidden size, intermediate size."""
        experts, hidden, intermediate = self.down.shape
        return experts, hidden, intermediate

    def __repr__(self) -> str:
        local, hidden, intermediate = self._sizes()
        return (
            f"{type(self).__name__}(experts {self.expert_offset} to "
            f"{self.expert_offset + local - 1} of {self.num_experts}, hidden={hidden}, "
            f"intermediate={intermediate}, device={self.gate_up.device})"
        )


def check_pair(gate_up: Tensor, down: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    checks.tensor("gate_up", gate_up, dtypes)
    if gate_up.ndim != 3 or gate_up.shape[1] % 2 or not gate_up.numel():
        raise checks.wrong_shape("gate_up", gate_up, "[experts, 2 x intermediate, hidden]")
    experts, rows, hidden = gate_up.shape
    meaning = "[experts, hidden, intermediate] to match gate_up"
    checks.tensor("down", down, dtypes, (experts, hidden, rows // 2), meaning, gate_up.device)


def check_scale_values(weights: Weights) -> None:
    """Refuse scales that no quantiser produces. Reads the device, so it belongs at load."""
    for name, scale in weights._scales().items():
        # Activations are divided by their scales, so those may not be zero either.
        divides = "input" in name
        bad = ~(scale.isfinite() & (scale > 0 if divides else scale >= 0))
        if bad.any():
            where = bad.nonzero()[0].tolist()
            raise InputError(
                f"{name}{where or ''} is {scale[tuple(where)].item()}; expected finite scales "
                f"{'above zero' if divides else 'of zero or more'}. Check that the checkpoint's "
                "scales were loaded."
            )
