"""What the runtime asks of a back end.

A `Backend` stands for a device name, and opens a `Device` for each session. The device holds the
session's state, and links bound plans into a `Program`, which runs them.
"""

from __future__ import annotations

import abc
import enum
import re
import time
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple, Protocol

from numflow._memory import Array, ErrorContext
from numflow.backends.running_sums import DenseSum, SparseSum
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.loop_entry import LoopEntry
from numflow.compiler.plan import Offered, Value, View
from numflow.errors import DeadlineExceededError, FailedPreconditionError
from numflow.graph.dtypes import DType

TIME_SLICE_SECONDS = 0.09  # How long a native loop keeps Ctrl-C and other threads waiting.


class Exit(enum.IntEnum):
    """Why a native loop returned."""

    RUNNING = 0
    LIMIT = 1  # The loop reached its limit of runs, updates or steps.
    TIME = 2  # The time slice is over.
    FAULT = 3  # A check failed.
    UNBOUND = 4  # The plan has not been bound for the next batch sizes yet.
    PAUSED = 5  # In the middle of a long run, so that Python can handle signals.


class Fault(NamedTuple):
    """A check that failed, and the two numbers for its message.

    Attributes:
        cause: The exception that a custom op's function raised, if that is why the check failed.
    """

    check: Value
    value: int
    limit: int
    cause: BaseException | None


class Program(Protocol):
    """A repeating cycle of runs, linked for one device and ready to launch."""

    def feed(self, arrays: Sequence[Array], queues: Sequence[Sequence[Array]] = ()) -> None:
        """Sets the feeds for the next launch.

        The last feeds may change from run to run. Each of those has a queue of dense arrays, with
        one for every run that the launch may make. The first is also in `arrays`.
        """

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        """Skips `skip` runs of the cycle, then runs until one of the limits, but at least once.

        Returns the `Exit`, the numbers of runs and of updates made, and the number of the binding
        that the last run chose for its batch sizes.
        """

    def fault(self) -> Fault:
        """Returns the check that made the last launch fail."""

    def results(self, views: tuple[View, ...]) -> list[Any]:
        """Returns copies of dense views of the arena. Scalars are NumPy scalars."""


class Device(abc.ABC):
    """One session's use of a device: its state, by name, and the memory that its programs share.

    Attributes:
        label: The name of the device in a trace, such as "CPU:0".
        generation: Changes when the shared memory is replaced by a larger one. Older programs still
            work, but keep the old memory alive.
        is_busy: Whether a run's feeds or results are in the shared memory.
        timeout: The seconds after which a launch gives up a `while_loop`, or `None`.
    """

    label: str
    generation = 0
    is_busy = False
    timeout: float | None = None

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The value of the state `global_step`. It is read around every monitored run."""

    @abc.abstractmethod
    def add_state(self, name: str, shape: Sizes, dtype: DType, in_context: ErrorContext) -> None:
        """Allocates a variable or counter. Its value is written before it is read."""

    @abc.abstractmethod
    def read(self, name: str) -> Array:
        """Returns a host copy of a variable or counter."""

    @abc.abstractmethod
    def write(self, name: str, value: Any) -> None:
        """Sets a variable or counter to `value`, which has its shape or is a scalar."""

    def offers(self, node: Value) -> Offered:
        """Whether the device has a kernel to use in place of this composite node's expansion.

        If so, the plan has one call of the kind `COMPOSITE`, with dense inputs and a dense output
        for each of the op's results. The answer must be the same for all of those results. It may
        depend on the op, its attributes, and its own and its inputs' dtypes and static shapes.

        The answer may also be a function, to be called in place of the op's `expand` rule. The
        device is asked about products and scatters too, for which it may give only such a function.
        """
        return False

    @abc.abstractmethod
    def link(
        self,
        entries: Sequence[LoopEntry],
        feeds: Sequence[tuple[Sizes, DType, ErrorContext]],
        earlier: Any,
        timed: bool = False,
    ) -> Program:
        """Makes a program for `entries`. It may extend `earlier`, a program for fewer bindings.

        If `timed`, the program is also a `timings.Timed`.
        """

    @abc.abstractmethod
    def close(self) -> None:
        """Frees the memory and ends the threads. It may be called again."""

    def require_time(self, deadline: float | None) -> None:
        """Raises if `time.monotonic()` has passed the `deadline` that came from `timeout`."""
        if deadline is not None and time.monotonic() >= deadline:
            raise DeadlineExceededError(
                f"The run has a while_loop, and did not end within its timeout of {self.timeout} s."
            )

    def require_idle(self) -> None:
        if self.is_busy:
            raise FailedPreconditionError(
                "The session is in the middle of a run. A signal handler may call its get and "
                "request_stop, but may not run or close it."
            )


BACKENDS: dict[str, type[Backend]] = {}  # By kind.


class Backend(abc.ABC):
    """A back end, for one device name. Defining `class Toy(Backend, kind="toy")` registers it.

    Making an instance must not open any hardware.

    Attributes:
        name: The device name that the user gave: the kind, and then a suffix.
        suffix: A regular expression for the suffixes, which start with ":" or "+".
        uses_gpu: Whether a cluster must reserve a GPU for each worker that uses the device.
    """

    suffix: ClassVar[str] = ""
    uses_gpu: ClassVar[bool] = False

    def __init_subclass__(cls, *, kind: str) -> None:
        if not re.fullmatch(r"\w+", kind):
            raise ValueError(f"A back end's kind must be one word, not {kind!r}.")
        if BACKENDS.setdefault(kind, cls) is not cls:
            raise ValueError(f"There is already a back end of the kind {kind!r}.")

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self) -> None:  # noqa: B027 (A back end that is always usable needs no check.)
        """Raises `UnavailableError` if this machine cannot use the device."""

    @abc.abstractmethod
    def open(self, threads: int | None) -> Device:
        """Makes a session's device. `threads` limits the CPU threads, if the back end uses any."""

    @abc.abstractmethod
    def dense_sum(self, dtype: DType) -> DenseSum:
        """Makes an empty sum for an accumulator. It takes no memory before its first add."""

    @abc.abstractmethod
    def sparse_sum(self, dtype: DType) -> SparseSum:
        """Makes an empty sum for a sparse accumulator."""
