"""Gradients that name only some rows of a variable."""
