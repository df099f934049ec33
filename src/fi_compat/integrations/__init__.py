"""fi_compat inside other libraries. Nothing here takes effect until it is asked to."""
