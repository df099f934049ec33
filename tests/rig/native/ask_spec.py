"""Prints the sources and flags of the importable FlashInfer's MoE module as JSON.

Runs as its own process, with one release on the path.
"""

import json

import flashinfer.jit.fused_moe as generator

# These fetch or link the Blackwell artifacts, which the rig supplies itself.
ARTIFACT_HELPERS = (
    "get_cubin",
    "get_artifact",
    "get_meta_hash",
    "download_trtllm_headers",
    "ensure_symlink",
    "verify_symlinked_headers",
    "write_filtered_metainfo",
)

for helper in ARTIFACT_HELPERS:
    setattr(generator, helper, lambda *args, **kwargs: "unused")
spec = generator.gen_trtllm_gen_fused_moe_sm100_module()
sources = [str(path) for path in spec.sources]
print(json.dumps({"sources": sources, "nvcc": spec.extra_cuda_cflags, "cxx": spec.extra_cflags}))
