"""Real serving engines over the rig. docs/rig.md says what is real and what stands in."""
