"""Generating the source of CUDA kernels, and compiling it."""
