"""Runs a kernel's source on Numba's CUDA simulator, with every access to memory checked."""

import functools
import hashlib
import operator
import threading
import time
import types
from unittest import mock

import numpy as np

from numflow.backends.cuda.codegen import jit
from stand_in.routines import interpret

_atomic = threading.Lock()


def _is_alive(thread):
    """The simulator asks this in a busy loop, which would keep its threads from the GIL."""
    time.sleep(0)
    return threading.Thread.is_alive(thread)


class Pointer:
    """Refuses an access outside its allocation, and one that races with another of the launch."""

    def __init__(self, array, start, accesses):
        self.array, self.start, self.accesses = array, start, accesses
        self.address = array.ctypes.data

    def _touch(self, index, how):
        at = self.start + operator.index(index)
        assert 0 <= at < self.array.size, f"element {at} of {self.array.size}"
        thread = threading.current_thread()
        block, me, barriers = thread.blockIdx.x, thread.threadIdx.x, getattr(thread, "barriers", 0)
        earlier = self.accesses.setdefault(self.address + at * self.array.itemsize, {})
        for other in ["write"] + [kind for kind in ("read", "atomic") if kind != how]:
            for their_block, them, then in list(earlier.get(other, ())):
                is_ordered = their_block == block and (them == me or then < barriers)
                assert is_ordered, f"a {how} races with a {other} by thread {their_block, them}"
        earlier.setdefault(how, set()).add((block, me, barriers))
        return at

    def __getitem__(self, index):
        return self.array[self._touch(index, "read")]

    def __setitem__(self, index, value):
        self.array[self._touch(index, "write")] = value

    def lower(self, index, value):
        with _atomic:
            at = self._touch(index, "atomic")
            self.array[at] = min(self.array[at], value)


class Simulator:
    """Each CUDA thread is a Python thread, so blocks are small. Nothing is compiled."""

    threads = 8

    def machine_code(self, kernel, capability):
        return f"kernel_{hashlib.sha256(repr(kernel).encode()).hexdigest()}", b"source"

    def run(self, kernel, blocks, arguments, memory, backwards):
        from numba.cuda.simulator import kernel as simulated
        from numba.cuda.simulator import kernelapi

        accesses, shared = {}, {}

        def argument(kind, value):
            if not kind.endswith("*"):
                return np.dtype(kind).type(value.value)
            dtype = np.dtype(kind[:-1])
            whole, offset = memory(value.value)
            assert offset % dtype.itemsize == 0, "a pointer is misaligned"
            array = whole[: whole.size // dtype.itemsize * dtype.itemsize].view(dtype)
            return Pointer(array, offset // dtype.itemsize, accesses)

        def shared_array(self, size, dtype):
            key = threading.current_thread().blockIdx.x, dtype
            return shared.setdefault(key, Pointer(np.full(size, 77, dtype), 0, accesses))

        def syncthreads(self):
            thread = threading.current_thread()
            thread.syncthreads()
            thread.barriers = getattr(thread, "barriers", 0) + 1

        scope = jit.NAMES | {r.symbol: functools.partial(interpret, r) for r in kernel.routines}
        scope |= {"select": lambda test, a, b: a if test else b}
        scope |= {"quotient": operator.floordiv, "modulo": operator.mod, "lower": Pointer.lower}
        scope["errstate"] = np.errstate
        exec(kernel.text, scope)
        if written := getattr(scope["kernel"], "py_func", None):
            # The simulator swaps `cuda` in the globals of the function that it is given.
            scope |= {k: v for k, v in written.__globals__.items() if not k.startswith("__")}
            scope["kernel"] = types.FunctionType(written.__code__, scope)
        exec("def quiet(*values):\n    with errstate(all='ignore'): kernel(*values)", scope)
        values = map(argument, kernel.types, arguments)
        try:
            with (
                mock.patch.object(kernelapi.FakeCUDAShared, "array", shared_array),
                mock.patch.object(kernelapi.FakeCUDAModule, "syncthreads", syncthreads),
                mock.patch.object(simulated.BlockThread, "is_alive", _is_alive),
            ):
                simulated.FakeCUDAKernel(scope["quiet"], False)[blocks, kernel.threads](*values)
        except Exception as error:
            error.add_note(kernel.text)
            raise
