"""The driver's and cuBLAS's functions, with their C signatures and the rules that they enforce."""

import bisect
import collections
import contextlib
import ctypes
import functools
import itertools
import subprocess
import tempfile
import threading
import time
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from numflow.backends.cuda import driver
from numflow.backends.cuda.codegen import loader, source

OUT_OF_MEMORY, NO_DEVICE, UNSUPPORTED_PTX_VERSION, UNKNOWN = 2, 100, 222, 999
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, BLAS_EXECUTION_FAILED = 900, 901, 13
_CONTEXTS = 500  # The handle of GPU 0's primary context. The other GPUs' follow.
HANDLE, OUT, INT_OUT = c_void_p, POINTER(c_void_p), POINTER(c_int)
_PARAMETERS = {"int64": ctypes.c_int64, "float32": ctypes.c_float, "float64": ctypes.c_double}
_SIGNATURES = {}


def takes(*parameters, in_context=True):
    def note(method):
        _SIGNATURES[method.__name__] = parameters, in_context
        return method

    return note


class Stream:
    """Work is done at once, unless it is captured. `depth` is the longest chain before the next."""

    nodes, depth = None, 0


class Driver:
    """Attributes:
    engine: What runs kernels. Without one, the machine has no GPU.
    calls: How often each function was called, and "kernel" and "gemm" were run.
    failures: For a function's name, the status that it is to return.
    errors: Broken rules, and errors in kernels.
    gpus: How many GPUs it has. They share one memory.
    opened: The GPUs whose primary contexts have been retained.
    takes_ptx: Whether it is new enough for the installed compiler's PTX.
    """

    def __init__(self):
        self.engine, self.errors, self.failures = None, [], {}
        self.calls, self.capacity, self.version = collections.Counter(), 2**33, 13000
        self._memory, self._starts, self._kernels, self._objects = {}, [], {}, {}
        self._numbers, self._local = itertools.count(1000), threading.local()
        self._running, self._captures = threading.RLock(), {}  # Whether each capture is spoilt.
        self.gpus, self.opened, self.takes_ptx = 1, set(), False
        with tempfile.TemporaryDirectory() as folder:
            path, code = f"{folder}/libcuda.so.1", Path(__file__).with_name("libcuda.c")
            flags = ["-shared", "-fPIC", "-O0", "-Wl,-soname,libcuda.so.1,--no-as-needed"]
            subprocess.run(["cc", *flags, code, "-o", path, "-lm"], check=True)
            self.library = ctypes.CDLL(path)
            self._functions = {name: self._wrap(name, *rule) for name, rule in _SIGNATURES.items()}
            self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(self._address_of)
            c_void_p.in_dll(self.library, "find_function").value = _address(self._find)
            driver._bindings().cuInit(0)  # The bindings look for the file once.
        prototypes = driver._blas_prototypes().items()
        self.blas = SimpleNamespace(**{name: self._wrap(name, p, True) for name, p in prototypes})

    @contextlib.contextmanager
    def running(self, engine):
        """Has `gpus` GPUs, whose kernels `engine` runs."""

        def machine_code(kernel, capability):
            name, image = engine.machine_code(kernel, capability)
            self._kernels[name] = kernel
            return name, image

        self.engine, self.errors, self.failures = engine, [], {}
        self.calls.clear()
        self.opened.clear()
        with (
            mock.patch.object(loader, "machine_code", machine_code),
            mock.patch.object(source, "THREADS", engine.threads),
            mock.patch.object(driver, "_blas", return_value=self.blas),
            mock.patch.object(driver, "gpu", functools.cache(driver.Gpu)),
        ):
            try:
                yield self
            finally:
                self.engine, self.failures = None, {}
        assert not self.errors, self.errors[0]

    @property
    def bytes_in_use(self):
        return sum(array.size for array in self._memory.values())

    @property
    def contexts(self):
        """The calling thread's stack of current contexts, as the numbers of their GPUs."""
        return vars(self._local).setdefault("contexts", [])

    def _address_of(self, name):
        function = self._functions.get(name.decode())
        return function and _address(function)

    def _wrap(self, name, parameters, in_context):
        def call(*arguments):
            self.calls[name] += 1
            try:
                assert not in_context or self.contexts, "no current context"
                return self.failures.get(name) or getattr(self, name)(*arguments) or 0
            except Exception:
                self.errors.append(traceback.format_exc())
                print(self.errors[-1])
                return UNKNOWN

        return ctypes.CFUNCTYPE(c_int, *parameters)(call)

    def _new(self, out, item):
        out[0] = number = next(self._numbers)
        self._objects[number] = item

    def _destroy(self, handle):
        del self._objects[handle]

    def _find_memory(self, address, size=0):
        """The live allocation that holds these bytes, and their offset in it."""
        start = self._starts[bisect.bisect(self._starts, address) - 1]
        assert 0 <= address - start <= self._memory[start].size - size, "not in device memory"
        return self._memory[start], address - start

    def _submit(self, handle, work):
        stream = self._objects[handle]
        if stream.nodes is None:
            with self._running:
                work()
        elif self._captures.get(id(stream.nodes)):
            return CAPTURE_INVALIDATED
        else:
            stream.nodes.append((stream.depth, work))
            stream.depth += 1

    def _copy(self, stream, target, origin, size, *on_device):
        assert self._objects[stream].nodes is None, "a copy during a capture"
        for address in on_device:
            self._find_memory(address, size)
        ctypes.memmove(target, origin, size)

    @takes(c_uint, in_context=False)
    def cuInit(self, flags):
        return 0 if self.engine else NO_DEVICE

    @takes(INT_OUT, in_context=False)
    def cuDriverGetVersion(self, out):
        out[0] = self.version

    @takes(INT_OUT, in_context=False)
    def cuDeviceGetCount(self, out):
        out[0] = self.gpus

    @takes(INT_OUT, c_int, in_context=False)
    def cuDeviceGet(self, out, number):
        out[0] = number

    @takes(INT_OUT, c_int, c_int, in_context=False)
    def cuDeviceGetAttribute(self, out, attribute, device):
        out[0] = {75: 9, 76: 0}[attribute]

    @takes(OUT, c_int, in_context=False)
    def cuDevicePrimaryCtxRetain(self, out, device):
        self.opened.add(device)
        out[0] = _CONTEXTS + device

    @takes(HANDLE, in_context=False)
    def cuCtxPushCurrent(self, context):
        assert 0 <= context - _CONTEXTS < self.gpus
        self.contexts.append(context - _CONTEXTS)

    @takes()
    def cuCtxSynchronize(self):
        """It fails during any thread's capture, in any mode, and spoils that capture."""
        self._captures = dict.fromkeys(self._captures, True)
        return CAPTURE_UNSUPPORTED if self._captures else 0

    @takes(OUT)
    def cuCtxPopCurrent(self, out):
        self.contexts.pop()

    @takes(OUT, c_size_t)
    def cuMemAlloc(self, out, size):
        assert size
        if self.bytes_in_use + size > self.capacity:
            return OUT_OF_MEMORY
        raw = np.empty(size + 512, np.uint8)
        raw[: 2**24] = 0xFF
        array = raw[-raw.ctypes.data % 256 :][:size]
        self._memory[array.ctypes.data], out[0] = array, array.ctypes.data
        bisect.insort(self._starts, out[0])

    @takes(c_void_p)
    def cuMemFree(self, address):
        self._starts.remove(address)
        del self._memory[address]

    @takes(POINTER(c_size_t), POINTER(c_size_t))
    def cuMemGetInfo(self, free, total):
        free[0], total[0] = self.capacity - self.bytes_in_use, self.capacity

    @takes(c_void_p, c_void_p, c_size_t, HANDLE)
    def cuMemcpyHtoDAsync(self, target, origin, size, stream):
        self._copy(stream, target, origin, size, target)

    @takes(c_void_p, c_void_p, c_size_t, HANDLE)
    def cuMemcpyDtoHAsync(self, target, origin, size, stream):
        self._copy(stream, target, origin, size, origin)

    @takes(c_void_p, c_void_p, c_size_t, HANDLE)
    def cuMemcpyDtoDAsync(self, target, origin, size, stream):
        self._copy(stream, target, origin, size, target, origin)

    @takes(OUT, c_uint)
    def cuStreamCreate(self, out, flags):
        self._new(out, Stream())

    @takes(OUT, c_uint)
    def cuEventCreate(self, out, flags):
        self._new(out, SimpleNamespace(keeps_time=not flags & 2, time=None))

    @takes(HANDLE)
    def cuStreamSynchronize(self, stream):
        assert self._objects[stream].nodes is None, "a wait during a capture"

    @takes(OUT, c_void_p)
    def cuModuleLoadData(self, out, image):
        if ctypes.string_at(image, 4) not in (b"\x7fELF", b"sour"):
            assert b".version" in ctypes.string_at(image)
            if not self.takes_ptx:
                return UNSUPPORTED_PTX_VERSION
        self._new(out, "module")

    @takes(OUT, HANDLE, c_char_p)
    def cuModuleGetFunction(self, out, module, name):
        self._new(out, self._kernels[name.decode()])

    @takes(HANDLE, *[c_uint] * 7, HANDLE, OUT, OUT)
    def cuLaunchKernel(self, function, blocks, *rest):
        kernel, (*sizes, stream, parameters, extra) = self._objects[function], rest
        assert 0 < blocks < 2**31
        assert (sizes, bool(extra)) == ([1, 1, kernel.threads, 1, 1, 0], False)
        assert 8 * len(kernel.types) <= 4096, "too many parameters"
        kinds = [_PARAMETERS.get(kind, c_void_p) for kind in kernel.types]
        values = [kind(kind.from_address(parameters[i]).value) for i, kind in enumerate(kinds)]

        def run():
            self.calls["kernel"] += 1
            for value in values:
                if isinstance(value, c_void_p) and value.value:
                    self._find_memory(value.value)
            backwards = self.calls["kernel"] % 3 == 0
            self.engine.run(kernel, blocks, values, self._memory_or_none, backwards)

        return self._submit(stream, run)

    def _memory_or_none(self, address):
        return self._find_memory(address) if address else (np.zeros(0, np.uint8), 0)

    @takes(HANDLE, c_int)
    def cuStreamBeginCapture(self, handle, mode):
        stream = self._objects[handle]
        assert stream.nodes is None
        stream.nodes, stream.depth, stream.joined = [], 0, []
        self._captures[id(stream.nodes)] = False

    @takes(HANDLE, HANDLE)
    def cuEventRecord(self, event, handle):
        stream = self._objects[handle]
        assert stream.nodes is not None
        vars(self._objects[event]).update(stream=stream, depth=stream.depth)

    @takes(HANDLE, HANDLE, c_uint)
    def cuEventRecordWithFlags(self, event, handle, flags):
        assert (flags, self._objects[handle].nodes is not None) == (1, True)
        event = self._objects[event]
        return self._submit(handle, lambda: setattr(event, "time", time.monotonic()))

    @takes(POINTER(ctypes.c_float), HANDLE, HANDLE)
    def cuEventElapsedTime(self, out, start, end):
        start, end = self._objects[start], self._objects[end]
        assert all(event.keeps_time and event.time for event in (start, end))
        out[0] = 1000 * (end.time - start.time)

    @takes(HANDLE, HANDLE, c_uint)
    def cuStreamWaitEvent(self, handle, event, flags):
        stream, event = self._objects[handle], self._objects[event]
        if stream.nodes is None:
            stream.nodes, stream.depth = event.stream.nodes, 0
            event.stream.joined.append(stream)
        stream.depth, event.stream.seen = max(stream.depth, event.depth), event.depth

    @takes(HANDLE, OUT)
    def cuStreamEndCapture(self, handle, out):
        stream = self._objects[handle]
        if stream.nodes is None:
            return 401
        is_joined = all(getattr(other, "seen", None) == other.depth for other in stream.joined)
        nodes = stream.nodes
        for each in stream, *stream.joined:
            each.nodes = None
        if self._captures.pop(id(nodes)):
            return CAPTURE_INVALIDATED
        return self._new(out, nodes) if is_joined else 904

    @takes(OUT, HANDLE, ctypes.c_uint64)
    def cuGraphInstantiateWithFlags(self, out, graph, flags):
        self._new(out, list(self._objects[graph]))

    @takes(HANDLE, HANDLE)
    def cuGraphLaunch(self, graph, stream):
        """Nodes that may run side by side run in either order."""
        nodes = self._objects[graph][:: -1 if self.calls["cuGraphLaunch"] % 2 else 1]
        for _, work in sorted(nodes, key=lambda node: node[0]):
            self._submit(stream, work)

    cuStreamDestroy = cuEventDestroy = cuGraphDestroy = cuGraphExecDestroy = _destroy
    for _name in "Stream", "Event", "Graph", "GraphExec":
        _SIGNATURES[f"cu{_name}Destroy"] = (HANDLE,), True
    cublasDestroy_v2 = _destroy

    def cublasCreate_v2(self, out):
        self._new(out, SimpleNamespace(stream=None, workspace=None))

    def cublasSetStream_v2(self, handle, stream):
        vars(self._objects[handle]).update(stream=stream, workspace=None)

    def cublasSetWorkspace_v2(self, handle, address, size):
        assert address % 256 == 0
        self._objects[handle].workspace = address, size

    def cublasSetMathMode(self, handle, mode):
        self.calls[f"math mode {mode}"] += 1

    def _gemm(self, dtype, handle, flip_a, flip_b, m, n, k, alpha, a, b, beta, c, batch):
        handle, item = self._objects[handle], np.dtype(dtype).itemsize
        assert (alpha[0], beta[0]) == (1, 0)
        assert min(m, n, k, batch) > 0

        def matrices(address, leading, step, rows, columns, is_flipped=False):
            if is_flipped:
                return matrices(address, leading, step, columns, rows).swapaxes(1, 2)
            assert leading >= rows, "the leading dimension is too small"
            whole, offset = self._find_memory(address)
            strides = step * item, item, leading * item
            return np.ndarray((batch, rows, columns), dtype, whole, offset, strides)

        def run():
            self.calls["gemm"] += 1
            self._find_memory(*handle.workspace)
            left, right = matrices(*a, m, k, flip_a), matrices(*b, k, n, flip_b)
            out = matrices(*c, m, n)
            assert not np.may_share_memory(out, left)
            assert not np.may_share_memory(out, right)
            with np.errstate(all="ignore"):
                out[...] = _product(left, right)

        return self._submit(handle.stream, run) and BLAS_EXECUTION_FAILED

    def _one(self, dtype, *x):
        a, b, c = (*x[7:9], 0), (*x[9:11], 0), (*x[12:], 0)
        return self._gemm(dtype, *x[:7], a, b, x[11], c, 1)

    def _many(self, dtype, *x):
        return self._gemm(dtype, *x[:7], x[7:10], x[10:13], x[13], x[14:17], x[17])

    cublasSgemm_v2 = functools.partialmethod(_one, "float32")
    cublasDgemm_v2 = functools.partialmethod(_one, "float64")
    cublasSgemmStridedBatched = functools.partialmethod(_many, "float32")
    cublasDgemmStridedBatched = functools.partialmethod(_many, "float64")


def _product(left, right):
    """cuBLAS promises no order for a sum. A small result gets the least accurate: term by term."""
    if left.shape[1] * right.shape[2] > 16:
        return left @ right
    return np.cumsum(left[:, :, :, None] * right[:, None], 2, left.dtype)[:, :, -1]


def _address(function):
    return ctypes.cast(function, c_void_p).value
