"""The kernels that drive a scan's steps without the interpreter."""

from __future__ import annotations

from typing import NamedTuple

from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import select


class PointKernel(NamedTuple):
    """Sets words in other kernels' tables, such as the address of the current step's row.

    Table: a count, and then for each word its address, a base, a stride, and the address of an
    index. The word becomes `base + stride * index`.
    """

    def emit(self, code: Code) -> None:
        with code.range(code.load(code.table)) as i:
            entry = code.table + (i * 4 + 1) * WORD
            word, base, stride, index = (code.load(entry + j * WORD) for j in range(4))
            code.store(word, base + stride * code.load(index))


class StepsKernel(NamedTuple):
    """Makes one stretch of a scan's steps, by calling some kernels in turn, again and again.

    Table: the address of the number of stretches left, the steps of a stretch, those of the last
    stretch, the number of kernels, and then each kernel and its table.
    """

    def emit(self, code: Code) -> None:
        left, usual, last, count = code.read(4)
        with code.range(select(code.load(left) == 1, last, usual)), code.range(count) as i:
            pair = code.table + (i * 2 + 4) * WORD
            code.call(code.load(pair), code.load(pair + WORD))
