"""Binding a plan to concrete sizes, and placing its tensors in memory."""
