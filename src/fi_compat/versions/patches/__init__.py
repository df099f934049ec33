"""What `rebind()` and the plug-in add to an imported FlashInfer."""
