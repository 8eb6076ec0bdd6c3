"""Launching kernels, the autograd node, and loading exports."""
