"""C++ kernels with explicit SIMD."""
