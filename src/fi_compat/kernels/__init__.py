"""Our device code, and the little host code that launches it. Only this package imports Triton."""
