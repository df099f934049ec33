"""What each build's `cutlass_fused_moe` takes, and its defects."""
