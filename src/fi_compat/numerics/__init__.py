"""Rounding, scaling and activations in PyTorch: the definitions that kernels are held to."""
