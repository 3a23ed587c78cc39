"""The CPU's written kernels: plain Numba functions, which `kernels/written.py` calls by name.

These modules import Numba, so they are imported only when a kernel is missing from the cache. A
kernel takes numbers and C-contiguous arrays and returns nothing. Its machine code must run without
Numba's runtime, so it can neither allocate nor raise: write loops in place of array expressions.
A kernel is compiled with `error_model="numpy"`, which a helper that divides must ask for itself.
"""
