"""The kernel that stores what one step of a scan yields."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cpu.code import Code
from numflow.backends.cpu.gather import across
from numflow.backends.cpu.values import Value
from numflow.graph.dtypes import UINT8


class PutKernel(NamedTuple):
    """Table: 1, columns, the address of the step's number, the bytes of a row, source, output."""

    itemsize: int

    def emit(self, code: Code) -> None:
        _, columns, step, stride = code.read(4)
        x, out = code.read_matrices(2)
        dtype = UINT8 if self.itemsize == 1 else np.dtype(f"i{self.itemsize}")
        target = out.address + code.load(step) * stride

        def copy(offset: Value, lanes: int) -> None:
            code.store(target + offset, code.load(x.address + offset, dtype, lanes))

        across(code, columns * self.itemsize, dtype, copy)
