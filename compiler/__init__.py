"""A PyTorch compiler whose every decision is data."""
