"""For each registered op, a way to draw an application of it.

Each file here has a dict `CASES`, from an op's name to a function that takes a `Case` and returns a
tensor. `drawing.py` has what they share.
"""

import importlib
import pkgutil

import numpy as np

from op_cases.drawing import ALL, BITS, FLOATS, NUMBERS, Case

__all__ = ["ALL", "BITS", "CASES", "FLOATS", "NUMBERS", "Case", "allowed_ulps"]

_FILES = [importlib.import_module(f"{__name__}.{m.name}") for m in pkgutil.iter_modules(__path__)]
CASES = {name: case for file in _FILES for name, case in getattr(file, "CASES", {}).items()}


def allowed_ulps(name, expected):
    """The rounding error of a long sum follows the size of its terms, even where they cancel."""
    if (
        name in ("tensordot", "matmul", "sparse_matmul", "convolution")
        and expected.dtype.kind == "f"
    ):
        return 64 * max(1, float(np.abs(expected[np.isfinite(expected)]).max(initial=0)) / 4)
    return 512 if name == "sum" else 64
