"""The trtllm backend: FlashInfer's Blackwell kernels, called as the plan's recipe says."""
