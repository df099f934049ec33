"""What FlashInfer's trtllm MoE functions take on each build, their defects, and the remedies."""
