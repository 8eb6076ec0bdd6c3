"""FX passes: functional ATen form, decomposition, autograd partition and padding."""
