"""Autograd's Python surface: custom Functions, checkpointing, transforms and the engine."""
