"""SGLang's own command line, over the rig: python -m tests.engines.serve_sglang --model-path ...

The RIG_ variables come from the `environment` fixture. SGLang's other processes import this module
again, and so get the same stand-ins.
"""

import os
import runpy

import wrapt

from tests.engines import flashinfer_kernels, sglang_machine, tapes

_BLOCKS = {"qwen3_moe": "Qwen3MoeSparseMoeBlock", "qwen2_moe": "Qwen2MoeSparseMoeBlock"}


def _record(module):
    block = getattr(module, _BLOCKS[module.__name__.rpartition(".")[2]])
    tapes.record_each_call(block, "layer_id")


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
