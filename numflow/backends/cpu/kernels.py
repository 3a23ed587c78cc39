"""From the description of a kernel to its address: in this process, on disk, or by compiling."""

from __future__ import annotations

import collections
import ctypes
import functools
import hashlib
import importlib.metadata
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import llvmlite
from llvmlite import binding

from numflow.backends.cpu import cache, foreign, host
from numflow.backends.cpu.code import Code
from numflow.ops import hashing


class Kernel(Protocol):
    """A tuple of plain values. With its class, they decide all of the code that `emit` writes."""

    def emit(self, code: Code) -> None: ...


Function = Callable[[int], None]

counts: collections.Counter[str] = collections.Counter()  # Kernels "compiled" and "loaded".

_addresses: dict[tuple[type, Kernel], int] = {}
_folder = functools.cache(cache.find_folder)


def address(kernel: Kernel) -> int:
    key = type(kernel), kernel
    if key not in _addresses:
        with foreign.COMPILING:
            if key not in _addresses:
                foreign.link(kernel)
                _addresses[key] = _load(*_object_code(kernel))
    return _addresses[key]


def function(kernel: Kernel) -> Function:
    """The kernel as a Python function, which runs without the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(address(kernel))


@functools.cache
def _fingerprint() -> str:
    """Everything besides a kernel's description that its code depends on."""
    files = [*sorted(Path(__file__).parent.glob("*.py")), Path(hashing.__file__)]
    facts = (
        [hashlib.sha256(file.read_bytes()).hexdigest() for file in files],
        importlib.metadata.version("numba"),
        llvmlite.__version__,
        binding.get_process_triple(),
        host.target(),
        host.vector_bytes(),
        [os.environ.get(f"NUMBA_{setting}") for setting in ("OPT", "ENABLE_AVX", "DEBUGINFO")],
    )
    return repr(facts)


def _object_code(kernel: Kernel) -> tuple[str, bytes]:
    key = hashlib.sha256(f"{_fingerprint()}{kernel!r}".encode()).hexdigest()[:40]
    folder = _folder()
    if folder and (entry := cache.read(folder, key)):
        counts["loaded"] += 1
        name, _, code = entry.partition(b"\0")
        return name.decode(), code
    from numflow.backends.cpu import jit  # With a warm cache, Numba is never imported.

    symbol, code = jit.compile_kernel(
        f"{type(kernel).__name__}_{key}", kernel.emit, host.vector_bytes()
    )
    counts["compiled"] += 1
    if folder:
        cache.write(folder, key, symbol.encode() + b"\0" + code)
    return symbol, code


@functools.cache
def _engine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    # Never freed: a helper thread may still be in its code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def _load(symbol: str, code: bytes) -> int:
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
