"""The program around the kernels: allocate, launch, call the library, free."""
