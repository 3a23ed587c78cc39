"""Reading a kernel's table as several named tuples."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numflow.backends.cpu.kernels.matmul.tiles import Words
from numflow.backends.cpu.llvm.builder import WORD, Code
from numflow.backends.llvm_ir.values import Value


def records(code: Code, table: Value, *kinds: Any) -> Iterator[Words]:
    """The words of a table that holds one named tuple of each of `kinds`, in that order."""
    for kind in kinds:
        yield Words(code, table, kind._fields)
        table += WORD * len(kind._fields)
