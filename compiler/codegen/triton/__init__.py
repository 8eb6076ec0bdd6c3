"""Kernels as Triton source. Nothing here imports Triton."""
