"""On Hopper, a layer's two GEMMs are one kernel in CUDA C++. Start at experts.cu.

Triton routes before it and sums after it. The kernel needs clusters, and control over the order of
its instructions, which the Triton releases that we support do not all give.
"""
