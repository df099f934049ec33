"""Prints the recipe of the importable FlashInfer's CUTLASS MoE module for sm_90, as JSON.

Runs as its own process, with one release on the path. The generated kernels go to the folder
that the first argument names.
"""

import json
import sys
from pathlib import Path

import flashinfer.jit.fused_moe as generator

generate = generator.generate_gemm_operations
generator.generate_gemm_operations = lambda folder, gpus: generate(Path(sys.argv[1]), gpus)
spec = generator.gen_cutlass_fused_moe_sm90_module()
recipe = {
    "sources": [str(path) for path in spec.sources],
    "includes": [str(path) for path in spec.extra_include_dirs],
    "nvcc": spec.extra_cuda_cflags,
    "cxx": spec.extra_cflags,
}
print(json.dumps(recipe))
