"""Loads one MoE layer, or one rank's share of it, from a safetensors checkpoint.

`loading` reads the values. `survey` makes its checks of names, types and shapes, without torch.
"""
