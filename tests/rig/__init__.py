"""Runs real FlashInfer builds without a Blackwell GPU. See docs/rig.md."""
