"""Launching a written kernel, which is a plain `cuda.jit` function, without importing Numba."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow.backends.cuda import written
from numflow.backends.cuda.codegen import source
from numflow.backends.cuda.codegen.source import GridLaunch, KernelSource
from numflow.graph.dtypes import DType


class Pointer(NamedTuple):
    """The address of a flat array in a GPU's memory."""

    address: int
    dtype: DType


Argument = Pointer | np.floating | int


def launch(function: str, threads: int, *arguments: Argument) -> GridLaunch:
    """The launch of "module.function" of `backends/cuda/written`, on at least `threads` threads.

    As with any Numba function, the types of the arguments select the machine code.
    """
    module, name = function.split(".")
    types, values = zip(*map(_typed, arguments), strict=True)
    text = f"from {written.__name__}.{module} import {name} as kernel\n"
    blocks = max(-(-threads // source.THREADS), 1)
    return GridLaunch(KernelSource(text, types, source.THREADS), blocks, values)


def _typed(argument: Argument) -> tuple[str, int | float]:
    if isinstance(argument, Pointer):
        return f"{argument.dtype}*", argument.address
    if isinstance(argument, np.floating):
        return argument.dtype.name, float(argument)
    return "int64", int(argument)
