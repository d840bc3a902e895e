"""CUDA kernels that are compiled for the work at hand."""
