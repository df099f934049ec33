"""The triton backend, and the fused work around FlashInfer. Importing it imports Triton."""
