"""Launching a plan's kernels, as captured graphs."""
