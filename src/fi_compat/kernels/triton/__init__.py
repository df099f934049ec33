"""The portable GEMMs, in Triton. Each has a file that launches it."""
