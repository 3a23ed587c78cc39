"""Soft dynamic time warping as a differentiable op for numflow."""

from numflow_dtw._ops import soft_dtw

__all__ = ["soft_dtw"]
