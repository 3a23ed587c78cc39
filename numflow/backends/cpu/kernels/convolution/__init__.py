"""Kernels for the convolutions that a matrix product of their windows does not suit."""
