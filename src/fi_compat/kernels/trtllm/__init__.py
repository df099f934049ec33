"""Our kernels on either side of FlashInfer's trtllm call. `backends.trtllm` launches them."""
