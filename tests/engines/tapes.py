"""Records what each MoE block of a running server takes and gives, for a test to collect.

The rows stay on the device, so that compiled code and CUDA graphs write them too.
"""

import functools
import threading
import time
from pathlib import Path

import torch

ASKED, WRITTEN = "tapes.asked", "tapes.pt"
_ROWS = 1024
_tapes = {}


class _Tape:
    def __init__(self, rows):
        self.rows = rows.new_zeros(_ROWS, rows.shape[1])
        self.length = torch.zeros((), dtype=torch.long, device=rows.device)

    def append(self, rows):
        places = (self.length + torch.arange(len(rows), device=rows.device)) % _ROWS
        self.rows.index_copy_(0, places, rows)
        self.length += len(rows)

    def take(self):
        rows = self.rows[: int(self.length)].cpu().clone()
        self.length.zero_()
        return rows


@torch.library.custom_op("rig::record", mutates_args=["y"])
def record(layer: int, x: torch.Tensor, logits: torch.Tensor, y: torch.Tensor) -> None:
    """It claims to write `y`, so that no compiler drops it."""
    rows = torch.cat([x.float(), logits.float(), y.float()], 1)
    if layer not in _tapes:
        _tapes[layer] = _Tape(rows)
    _tapes[layer].append(rows)


def record_each_call(block, numbered_by):
    """`block` is an engine's class of MoE block, and `numbered_by` its attribute for the layer."""
    forward = block.forward

    @functools.wraps(forward)
    def recorded(self, hidden_states, *args, **kwargs):
        x = hidden_states.clone()  # The experts may write over their input.
        y = forward(self, hidden_states, *args, **kwargs)
        record(getattr(self, numbered_by), x, self.gate(x)[0], y)
        return y

    block.forward = recorded


def take():
    """Return each block's rows so far."""
    with torch.inference_mode():
        return [_tapes[layer].take() for layer in sorted(_tapes)]


def hand_over(folder, **counters):
    """Each time that ASKED appears in `folder`, write the rows so far, and what `counters` give."""

    def watch():
        while True:
            time.sleep(0.05)
            if _tapes and Path(folder, ASKED).exists():
                blocks = take()
                counts = {name: count() for name, count in counters.items()}
                torch.save({"blocks": blocks, **counts}, Path(folder, WRITTEN))
                Path(folder, ASKED).unlink()

    threading.Thread(target=watch, daemon=True).start()
