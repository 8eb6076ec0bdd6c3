"""ATen to loops, one file per family of ops."""
