"""The values on which staging in PyTorch and staging in Triton must agree."""

import torch

QUIET = 1e-6
"""A row with no value above this may underflow to an all-zero block."""
SPARE = torch.finfo(torch.bfloat16).min
"""A spare column's TopK logit: below every weight, above the -inf of an expert not chosen."""
NEVER = -80.0
"""A logit whose sigmoid the kernel rounds to exactly zero."""
LEAST_SUM = 1e-30
"""Weights that sum to no more get equal sigmoids, so that the kernel does not divide 0 by 0."""
