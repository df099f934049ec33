"""Compiles a release's MoE module with a stand-in for its Blackwell GEMM."""
