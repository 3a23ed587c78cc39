"""Finding a kernel's machine code: in this process, in the disk cache, or by compiling it.

When a program first lacks a kernel, the program is assembled once more as a dry run, in which
missing kernels get the address 0 and are noted. They can then be compiled in parallel.
"""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from numflow import _system
from numflow.backends import cache
from numflow.backends.cpu.kernels import user_call
from numflow.backends.cpu.kernels.written import WrittenKernel
from numflow.backends.cpu.llvm import object_code, processor
from numflow.backends.cpu.llvm.builder import Code


class GeneratedKernel(Protocol):
    """A named tuple whose class and values decide what LLVM IR its `emit` writes."""

    def emit(self, code: Code) -> None: ...


Kernel = GeneratedKernel | WrittenKernel
Function = Callable[[int], None]

counts: collections.Counter[str] = collections.Counter()  # Kernels "compiled" and "loaded".

_addresses: dict[tuple[type, Kernel], int] = {}


class _Linking(threading.local):
    """The program that this thread is assembling, if any."""

    dry_run: Callable[[], object] | None = None
    threads = 1
    # Returns the cache folder to read from, which is looked up only once.
    folder: Callable[[], Path | None] | None = None
    missing: dict[str, Kernel] | None = None  # The kernels to compile, collected during a dry run.


_linking = _Linking()


def address(kernel: Kernel) -> int:
    """The kernel's address. In a dry run it may be 0, so only that run's program may keep it."""
    if found := _addresses.get((type(kernel), kernel)) or _fetch(kernel):
        return found
    if _linking.missing is not None:
        _linking.missing[_key(kernel)] = kernel
        return 0
    if _linking.dry_run:
        _compile_all(_missing_in(_linking.dry_run), _linking.threads)
    return obtain(kernel)


def is_dry_run() -> bool:
    """Whether `address` may give this thread 0."""
    return _linking.missing is not None


def function(kernel: Kernel) -> Function:
    """The kernel as a Python function, which runs without the GIL."""
    return ctypes.CFUNCTYPE(None, ctypes.c_int64)(address(kernel) or obtain(kernel))


@contextlib.contextmanager
def together(dry_run: Callable[[], object], threads: int) -> Iterator[None]:
    """Compiles all the kernels that `dry_run` asks for in parallel, if the block misses one."""
    try:
        _linking.dry_run, _linking.threads = dry_run, threads
        _linking.folder = functools.cache(object_code.usable_folder)
        yield
    finally:
        _linking.dry_run = _linking.missing = _linking.folder = None


def _missing_in(dry_run: Callable[[], object]) -> list[Kernel]:
    """Calls `dry_run`, and returns the kernels that it asked for and that need compiling."""
    _linking.dry_run, _linking.missing = None, (missing := dict[str, Kernel]())
    dry_run()
    _linking.missing = None
    return list(missing.values())


def _compile_all(kernels: Sequence[Kernel], threads: int) -> None:
    from numflow.backends import compile_progress
    from numflow.backends.cpu.llvm import parallel_compile

    storable = list(filter(_is_built_in, kernels))
    workers = min(threads, _system.cores()) - 1
    with (
        parallel_compile.compiling(storable, object_code.usable_folder(), workers),
        compile_progress.counter(len(kernels)) as report,
    ):
        for done, kernel in enumerate(kernels):
            report(done)
            obtain(kernel)


def _is_built_in(kernel: Kernel) -> bool:
    """Whether the fingerprint covers the kernel's source. Only then is it cached on disk."""
    if isinstance(kernel, WrittenKernel):
        return isinstance(kernel.function, str)
    return type(kernel).__module__.startswith("numflow.backends.cpu.")


def _key(kernel: Kernel) -> str:
    source = kernel.function if isinstance(kernel, WrittenKernel) else type(kernel)
    owner = "" if _is_built_in(kernel) else id(source)  # Two of them may have one name.
    return object_code.key_for(f"{owner}{kernel!r}")


def stored(kernel: Kernel) -> bytes | None:
    """The kernel's entry in the cache: its symbol, a zero, and its object code."""
    folder = (_linking.folder or object_code.usable_folder)()
    return cache.read(folder, _key(kernel)) if folder and _is_built_in(kernel) else None


def compile_and_store(kernel: Kernel) -> bytes:
    """Compiles the kernel, writes its entry to the cache, and returns the entry."""
    key = _key(kernel)
    name = f"{type(kernel).__name__}_{key}"
    # Both modules import Numba, which a process with a warm cache never does.
    if isinstance(kernel, WrittenKernel):
        from numflow.backends.cpu.llvm import written_jit

        symbol, code = written_jit.compile_kernel(name, kernel)
    else:
        from numflow.backends.cpu.llvm import jit

        symbol, code = jit.compile_kernel(name, kernel.emit, processor.vector_bytes())
    entry = symbol.encode() + b"\0" + code
    if _is_built_in(kernel) and (folder := object_code.usable_folder()):
        cache.write(folder, key, entry)
    return entry


def _fetch(kernel: Kernel) -> int | None:
    """The kernel's address, if it is loaded already or can be loaded from the cache."""
    with user_call.COMPILING:
        if (type(kernel), kernel) not in _addresses and (entry := stored(kernel)):
            _load(kernel, entry, "loaded")
        return _addresses.get((type(kernel), kernel))


def obtain(kernel: Kernel) -> int:
    """The kernel's real address, also in a dry run. The kernel is compiled now if need be."""
    if found := _addresses.get((type(kernel), kernel)):
        return found
    with user_call.COMPILING:
        return _fetch(kernel) or _load(kernel, compile_and_store(kernel), "compiled")


def _load(kernel: Kernel, entry: bytes, how: str) -> int:
    user_call.link(kernel)
    symbol, _, code = entry.partition(b"\0")
    counts[how] += 1
    found = _addresses[type(kernel), kernel] = object_code.load(symbol.decode(), code)
    return found
