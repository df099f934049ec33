"""What all our kernels share: routing, quantising, the final sum, and compiling ahead of time."""
