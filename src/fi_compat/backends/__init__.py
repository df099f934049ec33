"""The backends: trtllm (FlashInfer's kernels), triton (ours) and reference (plain PyTorch)."""
