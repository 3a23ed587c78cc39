"""Ops that reshape, slice, join, index and pad tensors."""
