"""`experts_implementation="fi_compat"` for Hugging Face transformers."""

from fi_compat.integrations.transformers.registration import discard_floats, plans, register

__all__ = ["discard_floats", "plans", "register"]
