"""Every call to the CUDA driver and to cuBLAS.

The calls use the GPU's primary context, as PyTorch, CuPy and JAX do. The context is pushed and
popped around the calls, so the calling thread's current device stays as it was.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import importlib
import importlib.util
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import POINTER, c_double, c_float, c_int, c_int64, c_size_t, c_void_p
from typing import Any, NamedTuple

import numpy as np

from numflow._memory import Array, ErrorContext
from numflow.backends import compile_progress
from numflow.backends.cuda.codegen import loader
from numflow.backends.cuda.codegen.source import GridLaunch, KernelSource
from numflow.errors import ResourceExhaustedError, UnavailableError
from numflow.graph.dtypes import FLOAT32, DType

_EXTRA = "install numflow with its extra, as in '.[cuda]'"
_OLDEST_GPU = 7, 5
_WORKSPACE_BYTES = 32 * 2**20  # What cuBLAS asks for on Hopper. It cannot allocate in a capture.
_NON_BLOCKING, _NO_TIMING = 1, 2  # Flags for streams and events.
_AS_NODE = 1  # CU_EVENT_RECORD_EXTERNAL. Without it, a captured event only orders the streams.
_BLAS_OUT_OF_MEMORY, _BLAS_TF32 = 3, 3
_CAPTURE_PAUSES = 0, 0.001, 0.004, 0.016, 0.064, 0.25, 1  # Seconds before each attempt.
_C_TYPES = {"int64": c_int64, "float32": c_float, "float64": c_double}


class BlasMatrix(NamedTuple):
    """A batch of column-major matrices, as cuBLAS takes them. The strides count elements."""

    address: int
    column_stride: int
    batch_stride: int
    is_transposed: bool = False


class Gemm(NamedTuple):
    """A product for cuBLAS: c = a @ b, `batch` times, where c is m by n."""

    dtype: DType
    batch: int
    m: int
    n: int
    k: int
    a: BlasMatrix
    b: BlasMatrix
    c: BlasMatrix


class Handle:
    """Device memory, a graph or an event, which is freed some time after its last reference."""

    def __init__(self, value: Any, size: int = 0) -> None:
        self.value, self.size = value, size


Piece = Handle | Callable[[], None]  # A part of a run: a graph, or work for the host.


@functools.cache
def _bindings() -> Any:
    if not (importlib.util.find_spec("numba_cuda") and importlib.util.find_spec("cuda")):
        raise UnavailableError(f"device='cuda' needs numba-cuda: {_EXTRA}.")
    return importlib.import_module("cuda.bindings.driver")


def _call(name: str, *arguments: Any) -> Any:
    """Calls the driver, raises if the status is an error, and returns the call's last result."""
    status, *results = getattr(_bindings(), name)(*arguments)
    if status:
        raise _error(name, status)
    return results[-1] if results else None


def _error(name: str, status: Any) -> Exception:
    kind = ResourceExhaustedError if "OUT_OF_MEMORY" in status.name else UnavailableError
    return kind(f"The GPU failed in {name}, with {status.name}.")


def _blas_prototypes() -> dict[str, list[Any]]:
    prototypes: dict[str, list[Any]] = {
        "cublasCreate_v2": [POINTER(c_void_p)],
        "cublasDestroy_v2": [c_void_p],
        "cublasSetStream_v2": [c_void_p, c_void_p],
        "cublasSetWorkspace_v2": [c_void_p, c_void_p, c_size_t],
        "cublasSetMathMode": [c_void_p, c_int],
    }
    for letter, real in ("S", POINTER(c_float)), ("D", POINTER(c_double)):
        head, one, many = [c_void_p, *[c_int] * 5], [c_void_p, c_int], [c_void_p, c_int, c_int64]
        prototypes[f"cublas{letter}gemm_v2"] = [*head, real, *one, *one, real, *one]
        batched = [*head, real, *many, *many, real, *many, c_int]
        prototypes[f"cublas{letter}gemmStridedBatched"] = batched
    return prototypes


@functools.cache
def _blas() -> Any:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    try:
        library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
    except (OSError, RuntimeError) as error:
        raise UnavailableError(f"A large matmul on a GPU needs cuBLAS: {_EXTRA}.") from error
    for name, parameters in _blas_prototypes().items():
        getattr(library, name).argtypes = parameters
    return library


def _call_blas(name: str, *arguments: Any) -> None:
    if status := getattr(_blas(), name)(*arguments):
        if status == _BLAS_OUT_OF_MEMORY:
            raise ResourceExhaustedError(f"The GPU has too little free memory for {name}.")
        raise UnavailableError(f"The GPU failed in {name}, with the status {status}.")


def _count_gpus() -> int:
    bindings = _bindings()
    try:
        [status] = bindings.cuInit(0)
    except RuntimeError as error:
        raise UnavailableError(
            "device='cuda' needs NVIDIA's driver, and libcuda.so.1 was not found. If this machine "
            "has no NVIDIA GPU, use device='cpu'."
        ) from error
    if status.name == "CUDA_ERROR_NO_DEVICE":
        return 0
    if status:
        raise UnavailableError(f"NVIDIA's driver could not start: {status.name}.")
    have, need = _call("cuDriverGetVersion") // 1000, bindings.CUDA_VERSION // 1000
    if have < need:
        raise UnavailableError(
            f"NVIDIA's driver supports CUDA {have}, and the installed packages are for CUDA {need}."
            " Update the driver."
        )
    return int(_call("cuDeviceGetCount"))


class Gpu:
    """One GPU, shared by all sessions and accumulators. Its context is current inside `with`."""

    def __init__(self, number: int) -> None:
        if number >= (count := _count_gpus()):
            hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
            raise UnavailableError(
                f"There is no GPU 'cuda:{number}': NVIDIA's driver finds {count or 'none'}"
                + ("." if hidden is None else f", with CUDA_VISIBLE_DEVICES={hidden!r}.")
            )
        device, names = _call("cuDeviceGet", number), _bindings().CUdevice_attribute
        self.capability: tuple[int, int] = (
            _call(
                "cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, device
            ),
            _call(
                "cuDeviceGetAttribute", names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, device
            ),
        )
        if self.capability < _OLDEST_GPU:
            found, needed = ("{}.{}".format(*pair) for pair in (self.capability, _OLDEST_GPU))
            raise UnavailableError(f"The GPU has compute capability {found}; {needed} is needed.")
        self.number = number
        self.lock = threading.RLock()  # Nothing is freed during a capture.
        self._context, self._process = _call("cuDevicePrimaryCtxRetain", device), os.getpid()
        self._functions: dict[KernelSource, Any] = {}
        self._garbage: collections.deque[Callable[[], object]] = collections.deque()

    def __enter__(self) -> None:
        if os.getpid() != self._process:
            raise UnavailableError("CUDA cannot be used after a fork; start workers with 'spawn'.")
        _call("cuCtxPushCurrent", self._context)

    def __exit__(self, *error: object) -> None:
        _bindings().cuCtxPopCurrent()

    def own(self, owner: object, function: Callable[[Any], object], handle: Any) -> None:
        """Has `collect` call `function(handle)` once `owner` is gone."""
        release = functools.partial(function, handle)
        weakref.finalize(owner, self._garbage.append, release).atexit = False

    def collect(self) -> None:
        """Frees the resources whose owners are gone."""
        with self, self.lock:
            while self._garbage:
                self._garbage.popleft()()

    def allocate(self, size: int, in_context: ErrorContext) -> Handle:
        """Allocates memory that is aligned to 256 bytes. The handle's value is the address."""
        self.collect()
        with self:
            try:
                memory = Handle(int(_call("cuMemAlloc", min(max(size, 1), 2**62))), size)
            except (ResourceExhaustedError, UnavailableError):
                status, free, _ = _bindings().cuMemGetInfo()
                if status:  # The GPU itself has failed.
                    raise
                need, free = size / 2**30, free / 2**30
                complaint = f"needs {need:,.2f} GiB of GPU memory, and {free:,.2f} GiB is free"
                raise ResourceExhaustedError(in_context(complaint)) from None
        self.own(memory, _bindings().cuMemFree, memory.value)
        return memory

    def load(self, wanted: Iterable[KernelSource]) -> None:
        """Loads kernels, with a line of progress if compiling them takes long."""
        missing = [kernel for kernel in dict.fromkeys(wanted) if kernel not in self._functions]
        with compile_progress.counter(len(missing)) as report:
            for done, kernel in enumerate(missing):
                report(done)
                self.function(kernel)

    def function(self, kernel: KernelSource) -> Any:
        """The driver's handle for a kernel, which is compiled and loaded on first use."""
        if kernel not in self._functions:
            name, image = loader.machine_code(kernel, self.capability)
            with self:
                try:
                    module = _call("cuModuleLoadData", np.frombuffer(image, np.uint8).copy())
                except UnavailableError as error:
                    if name in loader.unassembled:
                        raise UnavailableError(f"{error} {loader.unassembled[name]}") from None
                    raise
                self._functions[kernel] = _call("cuModuleGetFunction", module, name.encode())
        return self._functions[kernel]


gpu = functools.cache(Gpu)


class Queue:
    """A queue of work for a GPU, which is done in order. One thread at a time may use it.

    Graphs are captured on two streams of their own, so that a signal handler can copy meanwhile.
    """

    def __init__(self, gpu: Gpu, allows_tf32: bool = False) -> None:
        self.gpu, self._allows_tf32 = gpu, allows_tf32
        self._blas_handles: list[c_void_p] = []
        self._workspaces: list[Handle] = []
        with gpu:
            self._stream, *self._tracks = (_call("cuStreamCreate", _NON_BLOCKING) for _ in range(3))
            self._event = _call("cuEventCreate", _NO_TIMING)
        for stream in self._stream, *self._tracks:
            gpu.own(self, _bindings().cuStreamDestroy, stream)
        gpu.own(self, _bindings().cuEventDestroy, self._event)

    def upload(self, address: int, array: Array, waits: bool = True) -> None:
        """Copies a C-contiguous array to the GPU. Without `waits`, keep it until the next wait."""
        with self.gpu:
            if array.size:
                _call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self._stream)
            if waits:
                _call("cuStreamSynchronize", self._stream)

    def download(self, array: Array, address: int) -> Array:
        """Fills `array`, which is C-contiguous, once all earlier work is done."""
        with self.gpu:
            if array.size:
                _call("cuMemcpyDtoHAsync", array.ctypes.data, address, array.nbytes, self._stream)
            _call("cuStreamSynchronize", self._stream)
        return array

    def copy(self, target: int, source: int, size: int) -> None:
        with self.gpu:
            _call("cuMemcpyDtoDAsync", target, source, size, self._stream)

    def wait(self) -> None:
        with self.gpu:
            _call("cuStreamSynchronize", self._stream)

    def launch(self, launch: GridLaunch) -> None:
        with self.gpu:
            self._launch(launch, self._stream)

    def replay(self, graphs: Iterable[Piece], one_by_one: bool = False) -> None:
        """Launches graphs. With `one_by_one` it waits between them, so that Ctrl-C can stop it."""
        with self.gpu:
            for number, graph in enumerate(graphs):
                if one_by_one and number:
                    _call("cuStreamSynchronize", self._stream)
                if isinstance(graph, Handle):
                    _call("cuGraphLaunch", graph.value, self._stream)
                else:
                    graph()

    def prepare(self, levels: Sequence[Sequence[GridLaunch | Gemm]]) -> None:
        """Loads all that `capture` will need. cuBLAS loads lazily, so each product is run once."""
        self.gpu.load(x.kernel for level in levels for x in level if isinstance(x, GridLaunch))
        with self.gpu:
            for level in levels:
                for number, work in enumerate(level):
                    if isinstance(work, Gemm):
                        self._gemm(work, number % 2)
                        _call("cuStreamSynchronize", self._tracks[number % 2])

    def timer(self) -> Handle:
        """Makes an event that records a time."""
        with self.gpu:
            event = Handle(_call("cuEventCreate", 0))
        self.gpu.own(event, _bindings().cuEventDestroy, event.value)
        return event

    def nanoseconds(self, start: Handle, end: Handle) -> int:
        with self.gpu:
            return round(float(_call("cuEventElapsedTime", start.value, end.value)) * 1e6)

    def capture(
        self,
        levels: Sequence[Sequence[GridLaunch | Gemm]],
        timers: Sequence[tuple[Handle, Handle]] = (),
    ) -> Handle:
        """Captures a graph that runs the levels in order, and each level's work in parallel.

        Each pair of `timers` is recorded before and after one piece of work.
        """
        bindings = _bindings()
        for pause in _CAPTURE_PAUSES:
            if pause:
                time.sleep(pause)
            with self.gpu, self.gpu.lock:
                if (template := self._try_capture(levels, timers)) is None:
                    continue
                try:
                    graph = Handle(_call("cuGraphInstantiate", template, 0))
                finally:
                    bindings.cuGraphDestroy(template)
            self.gpu.own(graph, bindings.cuGraphExecDestroy, graph.value)
            return graph
        raise UnavailableError(
            f"The capture of a CUDA graph was invalidated {len(_CAPTURE_PAUSES)} times in a row. "
            "If another thread waits for the whole GPU, as torch.cuda.synchronize() does, have it "
            "wait for its own stream."
        )

    def _try_capture(
        self, levels: Sequence[Sequence[GridLaunch | Gemm]], timers: Sequence[tuple[Handle, Handle]]
    ) -> Any:
        """The graph's template, or `None` if a device-wide wait on some thread invalidated it."""
        bindings, main = _bindings(), self._tracks[0]
        mode = bindings.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        failure = None
        try:
            _call("cuStreamBeginCapture", main, mode)
            self._record(levels, timers)
        except UnavailableError as error:
            failure = error
        finally:  # Always end the capture, or the stream would go on capturing.
            status, template = bindings.cuStreamEndCapture(main)
        if status.name == "CUDA_ERROR_STREAM_CAPTURE_INVALIDATED":
            return None
        if failure or status:
            raise failure or _error("cuStreamEndCapture", status)
        return template

    def _record(
        self, levels: Sequence[Sequence[GridLaunch | Gemm]], timers: Sequence[tuple[Handle, Handle]]
    ) -> None:
        pairs, (main, side) = iter(timers), self._tracks
        for level in levels:
            if len(level) > 1:
                self._follow(side, main)
            for number, work in enumerate(level):
                track, pair = self._tracks[number % 2], next(pairs, None)
                if pair:
                    _call("cuEventRecordWithFlags", pair[0].value, track, _AS_NODE)
                if isinstance(work, GridLaunch):
                    self._launch(work, track)
                else:
                    self._gemm(work, number % 2)
                if pair:
                    _call("cuEventRecordWithFlags", pair[1].value, track, _AS_NODE)
            if len(level) > 1:
                self._follow(main, side)

    def _follow(self, waiter: Any, leader: Any) -> None:
        """Makes the stream `waiter` wait for the work that is queued on `leader`."""
        _call("cuEventRecord", self._event, leader)
        _call("cuStreamWaitEvent", waiter, self._event, 0)

    def _launch(self, launch: GridLaunch, stream: Any) -> None:
        kernel, blocks, arguments = launch
        typed = arguments, tuple(_C_TYPES.get(kind, c_void_p) for kind in kernel.types)
        grid, block = (blocks, 1, 1), (kernel.threads, 1, 1)
        _call("cuLaunchKernel", self.gpu.function(kernel), *grid, *block, 0, stream, typed, 0)

    def _blas_handle(self, track: int) -> c_void_p:
        """The cuBLAS handle of a stream. Each has its own workspace, which makes results repeat."""
        while len(self._blas_handles) <= track:
            handle, stream = c_void_p(), self._tracks[len(self._blas_handles)]
            self._workspaces.append(
                space := self.gpu.allocate(_WORKSPACE_BYTES, "cuBLAS {}.".format)
            )
            _call_blas("cublasCreate_v2", ctypes.byref(handle))
            self.gpu.own(self, _blas().cublasDestroy_v2, handle)
            _call_blas("cublasSetStream_v2", handle, int(stream))  # This resets the workspace.
            _call_blas("cublasSetWorkspace_v2", handle, space.value, space.size)
            if self._allows_tf32:
                _call_blas("cublasSetMathMode", handle, _BLAS_TF32)
            self._blas_handles.append(handle)
        return self._blas_handles[track]

    def _gemm(self, gemm: Gemm, track: int) -> None:
        dtype, batch, m, n, k, a, b, c = gemm
        letter, real = ("S", c_float) if dtype == FLOAT32 else ("D", c_double)
        head = self._blas_handle(track), a.is_transposed, b.is_transposed, m, n, k
        one, zero = ctypes.byref(real(1)), ctypes.byref(real(0))
        if batch == 1:
            _call_blas(f"cublas{letter}gemm_v2", *head, one, *a[:2], *b[:2], zero, *c[:2])
        else:
            name = f"cublas{letter}gemmStridedBatched"
            _call_blas(name, *head, one, *a[:3], *b[:3], zero, *c[:3], batch)
