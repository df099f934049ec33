"""What vLLM and SGLang need, beyond `rebind()`, to use any FlashInfer build."""
