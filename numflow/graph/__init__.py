"""Graphs, tensors, shapes and reverse-mode differentiation. Knows no back end."""
