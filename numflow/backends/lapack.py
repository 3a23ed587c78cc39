"""SciPy's LAPACK: the addresses of its routines, and holding it to one thread.

With more threads its results would depend on their number. The limit belongs to the whole process,
so it is set only while some run uses LAPACK.
"""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from numflow import _system
from numflow.errors import UnavailableError
from numflow.graph.dtypes import FLOAT32, DType

_THREAD_COUNTS = (
    ("scipy_openblas_get_num_threads", "scipy_openblas_set_num_threads"),
    ("flexiblas_get_num_threads", "flexiblas_set_num_threads"),
    ("openblas_get_num_threads", "openblas_set_num_threads"),
    ("MKL_Get_Max_Threads", "MKL_Set_Num_Threads"),
)


def _module() -> Any:
    from scipy.linalg import cython_lapack  # It takes longer than importing numflow.

    return cython_lapack


@functools.cache
def address(routine: str, dtype: DType) -> int:
    """The address of a routine, such as "potrf", for float32 or float64."""
    capsule = _module().__pyx_capi__[("s" if dtype == FLOAT32 else "d") + routine]
    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    signature = name_of(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if not signature.endswith(b", int *)"):
        raise UnavailableError(
            "nf.linalg needs a SciPy whose LAPACK takes 32-bit integers, as that of PyPI does."
        )
    return int(pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, signature))


@functools.cache
def _thread_count() -> tuple[Callable[[], int], Callable[[int], object]]:
    """The functions that get and set the threads of the BLAS that SciPy is linked with.

    threadpoolctl does not serve: it ignores every Python thread but the first that sets a limit.
    """
    library = ctypes.PyDLL(_module().__file__)  # A search of it covers the libraries that it needs.
    for get, set_ in _THREAD_COUNTS:
        if hasattr(library, get) and hasattr(library, set_):
            return getattr(library, get), getattr(library, set_)
    return lambda: 1, lambda count: None


class _OneThread:
    """Limits LAPACK to one thread, from the first call of `run` until none is in progress."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may start a run.
        self._users: set[object] = set()
        self._before: int | None = None  # The count to go back to.
        _system.on_fork(after_in_child=self._after_fork)

    def run(self, function: Any, *arguments: Any) -> Any:
        """Returns `function(*arguments)`. Ctrl-C at any point leaves the count of users right."""
        (get_count, set_count), user = _thread_count(), object()
        try:
            with self._lock:
                self._users.add(user)
                if (count := get_count()) != 1:
                    self._before = count
                    set_count(1)
            return function(*arguments)
        finally:
            self._users.discard(user)
            self._restore()

    def _restore(self) -> None:
        with self._lock:
            if self._before and not self._users:
                _thread_count()[1](self._before)
                self._before = None

    def _after_fork(self) -> None:
        self._lock, self._users = threading.RLock(), set()
        self._restore()


on_one_thread = _OneThread().run
