"""vLLM's own command line, over the rig: python -m tests.engines.serve_vllm serve MODEL ...

`servers.py` sets the RIG_ variables. vLLM's other processes import this module again, and so get
the same stand-ins.
"""

import functools
import os
import sys

import wrapt

from tests.engines import (
    claimed_gpu,
    flashinfer_kernels,
    machine,
    tapes,
    triton_kernels,
    vllm_operations,
    vllm_ranks,
)

_BLOCKS = {"qwen3_moe": "Qwen3MoeSparseMoeBlock", "qwen3_next": "Qwen3NextSparseMoeBlock"}


def _record(module):
    block = getattr(module, _BLOCKS[module.__name__.rpartition(".")[2]])
    build, made = block.__init__, []

    @functools.wraps(build)
    def numbered(self, *args, **kwargs):
        build(self, *args, **kwargs)
        self.number = len(made)
        made.append(self)

    block.__init__ = numbered
    tapes.record_each_call(block, "number")


machine.leave_unsteered(os.environ.get("RIG_UNSTEERED"))
_level = os.environ["RIG_LEVEL"]
_rigs = machine.provide_flashinfer(os.environ["RIG_FLASHINFER"], _level)
machine.keep_stores_on_loopback()
if _level == "hopper":
    machine.claim_blackwell("fused_moe.oracle.fp8", "fused_moe.experts.trtllm_fp8_moe")
else:
    triton_kernels.install()
    claimed_gpu.claim(os.environ["RIG_GPU"], int(os.environ.get("RIG_GPUS", 1)))
    flashinfer_kernels.install()
    vllm_operations.install()
    vllm_ranks.install()
for _family in _BLOCKS:
    wrapt.register_post_import_hook(_record, f"vllm.model_executor.models.{_family}")
tapes.hand_over(
    os.environ["RIG_FOLDER"],
    native_calls=lambda: _rigs[0].native.calls if _rigs else 0,
    tactics_tried=lambda: _rigs[0].native.tactics_tried if _rigs else 0,
    other_calls=lambda: dict(flashinfer_kernels.calls),
)

if __name__ == "__main__":
    from vllm.entrypoints.cli.main import main

    sys.argv[0] = "vllm"
    main()
