"""Kinds of call that several defects have in common."""

from collections.abc import Callable

from fi_compat.versions.trtllm import kernels
from fi_compat.versions.trtllm.defect import Call
from fi_compat.versions.trtllm.kernels import Kernel


def _uses(*among: Kernel) -> Callable[[Call], bool]:
    return lambda call: call.setup.kernel in among


is_block, is_per_tensor = _uses(kernels.BLOCK_FP8), _uses(kernels.PER_TENSOR_FP8)
is_nvfp4, _is_mxfp8 = _uses(kernels.NVFP4), _uses(kernels.MXFP8)


def is_fp4(call: Call) -> bool:
    return call.setup.kernel.takes_fp4


def is_microscaled(call: Call) -> bool:
    return is_fp4(call) or _is_mxfp8(call) or "fp8_quantization_type" in call.spec.options


def is_pre_routed(call: Call) -> bool:
    return call.setup.kind == "packed"
