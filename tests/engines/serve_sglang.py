"""SGLang's own command line, over the rig: python -m tests.engines.serve_sglang --model-path ...

The RIG_ variables come from the `environment` fixture. SGLang's other processes import this module
again, and so get the same stand-ins.
"""

import functools
import os
import runpy

import wrapt

from tests.engines import flashinfer_kernels, sglang_machine, tapes

_BLOCKS = {"qwen3_moe": "Qwen3MoeSparseMoeBlock", "qwen2_moe": "Qwen2MoeSparseMoeBlock"}


def _record(module):
    block = getattr(module, _BLOCKS[module.__name__.rpartition(".")[2]])
    forward = block.forward

    @functools.wraps(forward)
    def recorded(self, hidden_states, *args, **kwargs):
        x = hidden_states.clone()  # The experts may write over their input.
        y = forward(self, hidden_states, *args, **kwargs)
        tapes.record(self.layer_id, x, self.gate(x)[0], y)
        return y

    block.forward = recorded


_rigs = sglang_machine.install()
for _family in _BLOCKS:
    wrapt.register_post_import_hook(_record, f"sglang.srt.models.{_family}")
tapes.hand_over(
    os.environ["RIG_FOLDER"],
    native_calls=lambda: _rigs[0].native.calls,
    other_calls=lambda: dict(flashinfer_kernels.calls),
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
