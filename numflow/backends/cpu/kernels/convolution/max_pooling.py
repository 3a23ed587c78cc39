"""The kernel for the gradient of max pooling, which handles a whole window at a time."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.llvm.builder import Code
from numflow.backends.llvm_ir.values import lesser, select
from numflow.graph.dtypes import BOOL


class MaxGradientKernel(NamedTuple):
    """Gives each window's gradient to its first largest element, and 0 to the `taps` - 1 others.

    Table: windows, channels, the offset of each tap in the input and then in the result, and the
    matrices: the gradient, the input, the maxima and the result. There are at least `lanes`
    channels, and the last vector overlaps the one before it.
    """

    dtype: str
    lanes: int
    taps: int

    def emit(self, code: Code) -> None:
        code.is_tuned, dtype, lanes = True, np.dtype(self.dtype), self.lanes
        windows, channels = code.read(2)
        offsets = list(zip(code.read(self.taps), code.read(self.taps), strict=True))
        matrices = code.read_matrices(4)
        with code.range(windows) as window, code.range(0, channels, lanes) as channel:
            first = lesser(channel, channels - lanes)
            dy, x, y, dx = (matrix.at(window, first) for matrix in matrices)
            slope, largest = code.load(dy, dtype, lanes), code.load(y, dtype, lanes)
            is_left = code.constant(True, BOOL, lanes)
            for source, target in offsets[:-1]:
                is_less = code.load(x + source, dtype, lanes) < largest
                code.store(dx + target, select(is_left & ~is_less, slope, 0))
                is_left &= is_less
            code.store(dx + offsets[-1][1], select(is_left, slope, 0))
