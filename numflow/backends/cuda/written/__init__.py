"""CUDA's written kernels: plain `cuda.jit` functions, which `codegen/written_call.py` launches.

These modules import Numba, so they are imported only when a kernel is missing from the cache. A
kernel takes numbers, and pointers to flat arrays.
"""
