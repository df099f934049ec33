"""Computes, one row at a time, the little that the block kernel of an old build gets wrong."""

import dataclasses

import torch
from torch import Tensor

from fi_compat.backends.reference.runner import ReferenceRunner
from fi_compat.backends.trtllm.staging import Staged
from fi_compat.errors import UnsupportedError
from fi_compat.spec import BLOCK, LayerSpec, Routing, round_up
from fi_compat.tensors import Batch, ExpertTensors, is_capturing, present
from fi_compat.versions.trtllm.call_setup import CallSetup


class LeftOut:
    """Adds the choices that staging has left out, since the routing kernel would lose them."""

    def __init__(self, spec: LayerSpec, setup: CallSetup, fused: bool) -> None:
        self._fused = fused
        self._as_loaded = dataclasses.replace(
            spec,
            format=setup.kernel.format,
            intermediate=round_up(spec.intermediate, BLOCK),
            routing=Routing("custom", 2),
            static_scales=False,
            layout=spec.layout if spec.drop_in else setup.layout,
        )

    def __call__(self, tensors: ExpertTensors, staged: Staged, out: Tensor) -> None:
        if self._fused:
            from fi_compat.backends.trtllm import triton_repair

            triton_repair.add_left_out(self._as_loaded, tensors, staged, out)
            return
        packed = present(staged.left_out)
        if len(rows := packed[:, 0].nonzero()[:, 0]):
            ids, weights = (packed >> 16).masked_fill(packed == 0, -1), (packed << 16)
            batch = Batch(staged.x, staged.x_scale, None, ids, weights.view(torch.float32))
            missing = out.new_empty((len(rows), out.shape[1]), dtype=torch.float32)
            ReferenceRunner(self._as_loaded)(tensors, batch.take(rows), missing)
            out[rows] = (out[rows] + missing).to(out.dtype)


class Repair:
    """Computes again the rows that a dead block has turned to NaN, on builds up to 0.6.1.

    A drop-in call's weights are the caller's. They cannot be muted, and they may change at any
    time, even under a captured graph. So each result is looked at, whatever their values were.
    """

    def __init__(self, spec: LayerSpec, device: torch.device, fused: bool) -> None:
        self._spec, self._fused = spec, fused
        # The kernel writes this in host memory, so that reading it does not wait for the GPU.
        self._was_needed = None
        if not is_capturing(device):
            pinned = device.type == "cuda"
            self._was_needed = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=pinned)

    def __call__(self, tensors: ExpertTensors, batch: Batch, out: Tensor) -> None:
        if self._fused:
            from fi_compat.backends.trtllm import triton_repair

            triton_repair.repair(self._spec, tensors, batch, out, self._was_needed)
        elif is_capturing(out.device):
            raise UnsupportedError(
                "zero-block-nan: this FlashInfer can give rows of NaN, and without Triton 3.4 a "
                "captured graph would keep them. Upgrade to PyTorch 2.8 or FlashInfer 0.6.2, use "
                "fi_compat.prepare, or run without CUDA graphs."
            )
        elif (spoiled := out[:, 0].isnan()).any():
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
