"""Transformations of graphs and functions: differentiation, and `nf.function`."""
