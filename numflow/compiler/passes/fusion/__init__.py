"""Fusion: which nodes share a kernel, and the calls that result."""
