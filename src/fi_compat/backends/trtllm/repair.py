"""Computes again the rows that a dead block has turned to NaN, on builds up to 0.6.1.

A drop-in call's weights are the caller's. They cannot be muted, and they may change at any time,
even under a captured graph. So each result is looked at, and no decision rests on their values.
"""

import torch
from torch import Tensor

from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.tensors import Batch, ExpertTensors, is_capturing, present
from fi_compat.errors import warn_once
from fi_compat.spec import LayerSpec


class Repair:
    def __init__(self, spec: LayerSpec, device: torch.device, fused: bool) -> None:
        self._spec, self._fused = spec, fused
        # The kernel writes this in host memory, so that reading it does not wait for the GPU.
        self._was_needed = None
        if not is_capturing(device):
            pinned = device.type == "cuda"
            self._was_needed = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)
        if device.type == "cuda" and not fused:
            warn_once(
                "zero-block-nan: without Triton 3.4 each call waits for the GPU to look for rows "
                "of NaN, and a captured graph keeps them. Upgrade to PyTorch 2.8 or FlashInfer "
                "0.6.2, or use fi_compat.prepare."
            )

    def __call__(self, tensors: ExpertTensors, batch: Batch, out: Tensor) -> None:
        if self._fused:
            from fi_compat.backends.trtllm import fused_repair

            fused_repair.repair(self._spec, tensors, batch, out, self._was_needed)
        elif not is_capturing(out.device) and (spoiled := out[:, 0].isnan()).any():
            again = ReferenceRunner(self._spec)(tensors, batch.take(spoiled.nonzero()[:, 0]), None)
            out[spoiled] = again
            if again.isfinite().all(1).any():  # Otherwise the input was NaN.
                with torch.inference_mode():
                    present(self._was_needed).fill_(1)

    def was_needed(self) -> bool:
        """Since the last asking."""
        if self._was_needed is None or not self._was_needed.item():
            return False
        with torch.inference_mode():
            self._was_needed.zero_()
        return True
