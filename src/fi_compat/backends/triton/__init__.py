"""The triton backend, which runs a layer on our own kernels."""
