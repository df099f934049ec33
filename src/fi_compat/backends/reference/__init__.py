"""fp32 PyTorch on dequantised weights: what the other backends are held to, and the CPU path."""
