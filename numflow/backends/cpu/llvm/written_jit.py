"""Compiling a written kernel with Numba. This is imported only when one is missing from the cache.

Numba compiles a `cfunc` that reads the arguments from the table and calls the function. Numba does
not hand out object code, so that is made from the `cfunc`'s LLVM IR.
"""

from __future__ import annotations

import contextlib
import importlib
import itertools
import re
import signal
import threading
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numba
import numpy as np
from llvmlite import binding

from numflow.backends.cpu import written
from numflow.backends.cpu.kernels.written import WrittenKernel
from numflow.backends.cpu.llvm import machine_code
from numflow.backends.cpu.written.intrinsics import as_pointer

_ENTRY = """
def entry(table):
    words, floats = carray(table, {count}, np.int64), carray(table, {count}, np.float64)
    function({arguments})
"""
# Settings for debugging a user's own Numba code. Kernels are shared with processes that lack them.
_SETTINGS: dict[str, Any] = {"DISABLE_JIT": False, "BOUNDSCHECK": None, "DEBUGINFO_DEFAULT": False}
_RUNTIME_PREFIXES = "NRT_", "numba_", "Py", "_Py"
# A kernel's arrays own no memory, so there are no references to count.
COUNTING = re.compile(r"^.*call void @NRT_(in|de)cref\(.*$", re.MULTILINE)
MOST_ROUNDS = 3  # If Numba has not optimised, LLVM needs more than one to see that nothing raises.


def compile_kernel(name: str, kernel: WrittenKernel) -> tuple[str, bytes]:
    """Compiles the kernel to (symbol, object code). Not thread-safe."""
    with _deferring_ctrl_c(), mock.patch.multiple(numba.config, **_SETTINGS):
        scope = {"np": np, "carray": numba.carray, "as_pointer": as_pointer, "__name__": __name__}
        function = _find(kernel.function)  # Inlining it saves compiling it on its own first.
        scope["function"] = numba.njit(inline="always")(function.py_func)
        exec(_entry_source(kernel), scope)
        compiled = numba.cfunc("void(voidptr)", error_model="numpy")(scope["entry"])
    module = binding.parse_assembly(COUNTING.sub("", compiled.inspect_llvm()))
    module.get_function(compiled.native_name).name = name
    for _ in range(MOST_ROUNDS):
        machine_code.optimize(module, name)
        needed = [f.name for f in module.functions if f.name.startswith(_RUNTIME_PREFIXES)]
        if not needed:
            return name, machine_code.emit(module)
    raise TypeError(
        f"The kernel {kernel.function} allocates or can raise, so it needs Numba's runtime "
        f"({', '.join(needed)}). Use loops and `Scratch` arrays."
    )


def _find(function: Any) -> Any:
    if not isinstance(function, str):
        return function
    module, name = function.split(".")
    return getattr(importlib.import_module(f"{written.__name__}.{module}"), name)


def _entry_source(kernel: WrittenKernel) -> str:
    """The source of a function that reads the table as `Parameter` describes it."""
    arguments, positions = [], itertools.count()
    for dtype, rank, is_scratch in kernel.parameters:
        kind, first = f"np.{dtype.name.replace('bool', 'bool_')}", next(positions)
        if rank is None:
            arguments.append(f"{kind}({'floats' if dtype.kind == 'f' else 'words'}[{first}])")
            continue
        address = f"words[{first}]"
        if is_scratch:
            address = f"carray(as_pointer({address}), 1, np.int64)[0] + words[{next(positions)}]"
        shape = "".join(f"words[{next(positions)}], " for _ in range(rank))
        arguments.append(f"carray(as_pointer({address}), ({shape}), {kind})")
    return _ENTRY.format(count=next(positions), arguments=", ".join(arguments))


@contextlib.contextmanager
def _deferring_ctrl_c() -> Iterator[None]:
    """Delays Ctrl-C until the block ends. It would be lost in LLVM's callbacks into Numba."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    received: list[Any] = []
    signal.signal(signal.SIGINT, lambda *arguments: received.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if received:
            handler(*received[0])
