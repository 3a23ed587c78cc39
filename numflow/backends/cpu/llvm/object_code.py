"""Keeping object code in the disk cache, and loading it into the process."""

from __future__ import annotations

import ctypes
import functools
import hashlib
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from numflow.backends import cache
from numflow.backends.cpu import FINGERPRINT
from numflow.backends.cpu.llvm import processor
from numflow.backends.fingerprint import numba_version

_folder = functools.cache(cache.find_folder)


def usable_folder() -> Path | None:
    return _folder() if FINGERPRINT.is_current() else None


@functools.cache
def _fingerprint() -> str:
    """Everything besides a kernel's description that its code depends on."""
    facts = (
        FINGERPRINT.digest,
        numba_version(),
        llvmlite.__version__,
        binding.get_process_triple(),
        processor.target(),
        processor.vector_bytes(),
    )
    return repr(facts)


def key_for(description: str) -> str:
    return hashlib.sha256(f"{_fingerprint()}{description}".encode()).hexdigest()[:40]


@functools.cache
def _engine() -> Any:
    """LLVM's execution engine, which loads the kernels' object code."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    # Never freed: a helper thread may still be in its code while the interpreter shuts down.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine


def is_defined(symbol: str) -> bool:
    """Whether code that needs `symbol` can be loaded. LLVM ends the process if it cannot."""
    _engine()  # It makes the process's own symbols known.
    return bool(binding.address_of_symbol(symbol))


def load(symbol: str, code: bytes) -> int:
    """Loads `code`, and returns the address of its function `symbol`."""
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return int(engine.get_function_address(symbol))
