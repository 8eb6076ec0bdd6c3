"""C++ and Triton builds, kernel resources, the disk cache and timing."""
