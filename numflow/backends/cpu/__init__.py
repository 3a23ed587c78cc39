"""The CPU back end.

Every kernel is a single-threaded Numba `cfunc` that takes the address of a table of int64 words.
Threads get tables for different slices of the same call.
"""
