"""Conditional accumulators on arrays. `steps.py` has their rules; devices only add and divide."""
