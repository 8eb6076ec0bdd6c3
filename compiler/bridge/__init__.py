"""Every private torch and Triton name that the compiler uses, and nothing else."""
