"""From a kernel's source to machine code, with Numba and nvJitLink. It needs no GPU."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Iterator
from types import FunctionType, SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np

from numflow.backends.cuda.codegen import routines
from numflow.backends.cuda.codegen.source import KernelSource
from numflow.graph.dtypes import DTYPES
from numflow.graph.scalar import Routine


@contextlib.contextmanager
def as_in_old_numpy() -> Iterator[None]:
    """numba-cuda 0.30 uses `np.row_stack`, which NumPy 2.5 has removed, and what it deprecates."""
    is_missing = not hasattr(np, "row_stack")
    vars(np).setdefault("row_stack", np.vstack)
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            yield
    finally:
        if is_missing:
            del vars(np)["row_stack"]


with as_in_old_numpy():
    from cuda.bindings import nvjitlink
    from numba import cuda
    from numba.cuda import dispatcher, types
    from numba.cuda.core.compiler_lock import global_compiler_lock
    from numba.cuda.extending import intrinsic


@contextlib.contextmanager
def compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Keeps numba-cuda from the GPUs, and other threads from compiling meanwhile.

    For each callee it asks for the current GPU, and opens GPU 0 for good if there is none.
    """
    gpu = SimpleNamespace(compute_capability=capability)
    with (
        global_compiler_lock,
        as_in_old_numpy(),
        mock.patch.object(dispatcher, "get_current_device", return_value=gpu),
    ):
        yield


def _select(context: Any, condition: Any, a: Any, b: Any) -> Any:
    """`a if condition else b`, without a branch. It refuses to widen either."""
    if a != b:
        return None
    return a(types.boolean, a, b), lambda _, builder, __, values: builder.select(*values)


def _quotient(context: Any, a: Any, b: Any) -> Any:
    """`a // b` for numbers that are not negative, which spares the corrections."""
    word = types.int64
    return word(word, word), lambda _, builder, __, values: builder.udiv(*values)


def _modulo(context: Any, a: Any, b: Any) -> Any:
    word = types.int64
    return word(word, word), lambda _, builder, __, values: builder.urem(*values)


def _lower(context: Any, words: Any, index: Any, value: Any) -> Any:
    """`words[index] = min(words[index], value)`, atomically."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw(
            "min", builder.gep(values[0], values[1:2]), values[2], "monotonic"
        )

    return types.int64(words, types.int64, types.int64), emit


@functools.cache
def _intrinsic(routine: Routine) -> Any:
    return intrinsic(routines.definition(routine, types))


NAMES: dict[str, Any] = {
    "cuda": cuda,
    "inf": math.inf,
    "nan": math.nan,
    "boolean": np.bool_,
    **{dtype.name: dtype.type for dtype in DTYPES if dtype.kind != "b"},
    **{f.__name__[1:]: intrinsic(f) for f in (_select, _quotient, _modulo, _lower)},
}


def compile_ptx(kernel: KernelSource, name: str, capability: tuple[int, int]) -> tuple[str, str]:
    """The name of the entry point, which holds `name`, and the PTX."""
    scope: dict[str, Any] = NAMES | {"__name__": "numflow"}
    scope |= {routine.symbol: _intrinsic(routine) for routine in kernel.routines}
    parameters = [
        types.CPointer(getattr(types, kind[:-1])) if kind.endswith("*") else getattr(types, kind)
        for kind in kernel.types
    ]
    with compiling_for(capability):
        exec(compile(kernel.text, f"<{name}>", "exec"), scope)
        found = getattr(scope["kernel"], "py_func", scope["kernel"])  # Without `cuda.jit`.
        function = FunctionType(found.__code__, found.__globals__)
        function.__name__ = function.__qualname__ = name
        ptx, _ = cuda.compile_ptx(
            function,
            types.void(*parameters),
            # Whatever Numba's settings say: they are not in the cache's key.
            debug=False,
            opt=True,
            cc=capability,
            launch_bounds=kernel.threads,
        )
    [entry] = re.findall(r"\.entry\s+(\w+)", ptx)
    return entry, ptx


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """A cubin. A driver refuses PTX from a newer toolkit than its own, but loads its cubins.

    Raises:
        RuntimeError: nvJitLink is missing or has failed. The message has its version and log.
    """
    text, log = ptx.encode() + b"\0", ""
    try:
        linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
        try:
            nvjitlink.add_data(linker, nvjitlink.InputType.PTX, text, len(text), "kernel.ptx")
            nvjitlink.complete(linker)
            cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
            nvjitlink.get_linked_cubin(linker, cubin)
        except nvjitlink.nvJitLinkError:
            log = _error_log(linker)
            raise
        finally:
            nvjitlink.destroy(linker)
    except nvjitlink.nvJitLinkError as error:
        version = "{}.{}".format(*nvjitlink.version())
        raise RuntimeError(f"nvJitLink {version} failed with {error}. {log}".strip()) from error
    return bytes(cubin)


def _error_log(linker: int) -> str:
    log = bytearray(nvjitlink.get_error_log_size(linker))
    nvjitlink.get_error_log(linker, log)
    return log.decode(errors="replace").strip("\0\n ")
