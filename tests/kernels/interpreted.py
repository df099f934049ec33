"""Runs cases through the Triton kernels in Triton's interpreter, on a CPU.

python -m tests.kernels.interpreted, in a process of its own: Triton picks its mode at import.
"""

import os
import warnings

import numpy as np

from fi_compat.backends.trtllm import staging
from fi_compat.spec import gpus
from tests.kernels import (
    activation_cases,
    duplicate_cases,
    extreme_cases,
    repair_cases,
    sorting_cases,
)
from tests.kernels.staging_cases import STAGING_CASES, assert_same_staging
from tests.support import cases, interpreter, oracle

_SMALL = cases.SMALL.but(experts=6, rule=oracle.Rule("Renormalize", 2), tokens=5)
CASES = [
    _SMALL,
    _SMALL.but("pre-routed odd-ids quantized strided out"),
    _SMALL.but("padding fp16", tokens=7, format="per-channel", hidden=144, inner=48),
    _SMALL.but("own-router weight-on-input", format="static", share=(2, 3)),
    _SMALL.but("pre-routed odd-ids", tokens=1, format="per-channel", hidden=144, inner=48),
    *(_SMALL.but(rule=oracle.Rule(name, 2)) for name in ("DeepSeekV4", "Ernie", "GptOss")),
    _SMALL.but(
        "fp16 pre-routed odd-ids", tokens=2, share=(2, 3), rule=oracle.Rule("Renormalize", 4)
    ),
    _SMALL.but("quantized", tokens=1, rule=oracle.Rule("DeepSeekV3", 2, (3, 2), 2.5)),
]


def _add_instructions():
    """The interpreter runs no inline assembly, so it is told what our two pure pieces compute."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    def inline_asm_elementwise(asm, constraints, args, dtype, is_pure, pack):
        def like(data, scalar):
            return tl.tensor(TensorHandle(data, scalar), tl.block_type(scalar, list(data.shape)))

        data = args[0].handle.data
        if "fma.rn.bf16x2" in asm:  # Each half times the factor's upper one. Its lower one is 0.
            factor = np.int32(args[1]).view(np.float32)
            halves = (each.view(np.float32) * factor for each in (data << 16, data & -0x10000))
            return tuple(like(each.view(np.int32), tl.int32) for each in halves)
        assert asm == "mov.b32 {$0, $1}, $2;"
        return tuple(like(half.astype(np.uint16), tl.bfloat16) for half in (data, data >> 16))

    tl.inline_asm_elementwise = inline_asm_elementwise


def main():
    os.environ["TRITON_INTERPRET"] = "1"
    warnings.simplefilter("ignore")  # NumPy remarks on the NaN and Inf that the cases send.
    from fi_compat.backends.trtllm import triton_staging
    from tests.support.placements import check_chosen_ids

    interpreter.mend()
    _add_instructions()
    gpus.of_device = lambda device: gpus.Gpu("interpreter", (8, 9))
    for case in activation_cases.CASES + CASES:
        print(case, flush=True)
        oracle.assert_right(*cases.run(case, backend="triton", self_check=False)[1:])
    for case in activation_cases.DROP_IN_CASES:
        print(case, flush=True)
        activation_cases.check_drop_in(case, "cpu")
    for case, size in extreme_cases.SIZES:
        print(case, size, flush=True)
        extreme_cases.check_input_of_size(case, size, "cpu")
    for gate in (-16, -40):
        extreme_cases.check_gates_near(extreme_cases.SMALL, gate, "cpu")
    for setup, case in STAGING_CASES:
        print(setup.kind, case, flush=True)
        assert_same_staging(triton_staging, staging, setup, case, "cpu")
    for layout in repair_cases.LAYOUTS:
        repair_cases.check_repair(layout, "cpu")
    duplicate_cases.check_merging("cpu")
    sorting_cases.check_sorting()
    for case in (_SMALL, CASES[-1].but(tokens=3)):
        check_chosen_ids(case, "cpu", backend="triton", self_check=False)


if __name__ == "__main__":
    main()
