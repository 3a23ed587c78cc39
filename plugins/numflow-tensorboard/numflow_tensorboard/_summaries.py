"""Converts arrays and text to TensorBoard's summaries."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray
from tensorboard.compat.proto.summary_pb2 import HistogramProto, Summary

_FRACTIONS = np.linspace(0, 1, 31)  # TensorBoard draws 30 buckets.


def summary_of(tag: object, array: NDArray[Any] | str) -> Any:
    """A `Summary.Value`: a scalar, a histogram if `array` has axes, or text for a string."""
    text = str(tag).encode(errors="backslashreplace").decode()
    if isinstance(array, str):
        tensor = {"dtype": "DT_STRING", "string_val": [array.encode(errors="backslashreplace")]}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        return Summary.Value(tag=text, tensor=tensor, metadata=metadata)
    with np.errstate(over="ignore"):
        if array.ndim == 0:
            return Summary.Value(tag=text, simple_value=float(array.astype(np.float32)))
        return Summary.Value(tag=text, histo=_histogram(array.astype(np.float64).ravel()))


def _histogram(values: NDArray[np.float64]) -> Any:
    """A histogram of the finite values. A diverging model must not make its logger fail."""
    values = np.sort(values[np.isfinite(values)])
    if not values.size:
        return HistogramProto()
    low, high = values[0], values[-1]
    # np.histogram is avoided, because it fails when high - low overflows or is a few ulps.
    limits = np.unique(np.clip(low * (1 - _FRACTIONS) + high * _FRACTIONS, low, high)[1:])
    with np.errstate(invalid="ignore"):
        total, squares = values.sum(), np.square(values).sum()
    return HistogramProto(
        min=low,
        max=high,
        num=values.size,
        sum=total,
        sum_squares=squares,
        bucket_limit=limits.tolist(),
        bucket=np.diff(np.searchsorted(values, limits, side="right"), prepend=0).tolist(),
    )
