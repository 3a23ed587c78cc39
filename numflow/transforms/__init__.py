"""Transformations of graphs: differentiation in reverse mode and in forward mode."""
