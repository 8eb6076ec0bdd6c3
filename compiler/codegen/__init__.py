"""Schedule in, text out."""
