"""`experts_implementation="fi_compat"` for Hugging Face transformers."""

from fi_compat.integrations.transformers.registration import plans, register

__all__ = ["plans", "register"]
