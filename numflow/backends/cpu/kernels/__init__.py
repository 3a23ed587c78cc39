"""The generators of the CPU's kernels."""
