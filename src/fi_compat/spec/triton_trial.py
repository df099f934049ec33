"""Compiles a small kernel for one architecture, such as 103. It needs no GPU.

This runs in a process of its own, since LLVM aborts on some architectures that it does not know.
"""

import sys

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget


@triton.jit  # type: ignore[untyped-decorator]
def fill(out: tl.tensor) -> None:
    tl.store(out, tl.sum(tl.arange(0, 64).to(tl.float32), 0))


if __name__ == "__main__":
    source = triton.compiler.ASTSource(fill, {"out": "*fp32"})
    triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), 32))
