"""Scalar functions, elementwise ops and reductions."""
