"""Conditional accumulators on arrays. `base.py` has their rules; devices only add and divide."""
