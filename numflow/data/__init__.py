"""Datasets, which a plan draws its batches from without leaving native code."""

from numflow.data.dataset import Dataset

__all__ = ["Dataset"]
