"""The GPU backend: Triton kernels, torch for matrix products, and CUDA graphs."""
