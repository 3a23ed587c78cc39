"""What the runtime asks of a back end."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import Any, Protocol

from numflow._memory import Array, Blame
from numflow.compiler.bind.binding import Sizes
from numflow.compiler.bind.cycle import Turn
from numflow.compiler.plan import View
from numflow.errors import FailedPreconditionError
from numflow.graph.dtypes import DType
from numflow.graph.tensor import Tensor

TIME_SLICE_SECONDS = 0.09  # How long a native loop keeps Ctrl-C and other threads waiting.


class Exit(enum.IntEnum):
    """Why a native loop returned."""

    RUNNING = 0
    LIMIT = 1
    TIME = 2
    FAULT = 3
    UNBOUND = 4  # A choice found no stage for the batch sizes.
    PAUSED = 5  # In the middle of a long run, so that Python can handle signals.


class Program(Protocol):
    """A cycle of runs, ready to launch."""

    def feed(self, arrays: Sequence[Array]) -> None:
        """Sets the feeds for the next launch."""

    def launch(
        self, skip: int, runs: int, updates: int, step: int, seconds: float
    ) -> tuple[int, int, int, int]:
        """Skips `skip` runs of the cycle, then runs until one of the limits, but at least once.

        Returns the exit, how many runs and updates it did, and which stage the last choice took.
        """

    def fault(self) -> tuple[Tensor, int, int]:
        """The check that failed, and the two values for its message.

        If a custom op's function raised an exception, this raises `custom.failure` of it instead.
        """

    def results(self, views: tuple[View, ...]) -> list[Any]:
        """Copies of dense views of the arena. Scalars are NumPy scalars."""


class Device(abc.ABC):
    """A session's memory: its state, by name, and what its programs share.

    Attributes:
        label: Its name in a trace.
        generation: Changes when the shared memory is replaced by a larger one. Older programs still
            work, but keep the old memory alive.
        is_busy: A run's feeds or results are in the shared memory.
    """

    label = "CPU:0"
    generation = 0
    is_busy = False

    @property
    @abc.abstractmethod
    def step(self) -> int:
        """The state called `global_step`. It is asked for around every monitored run."""

    @abc.abstractmethod
    def add_state(self, name: str, shape: Sizes, dtype: DType, blame: Blame) -> None: ...

    @abc.abstractmethod
    def read(self, name: str) -> Array:
        """A copy of some state."""

    @abc.abstractmethod
    def write(self, name: str, value: Any) -> None:
        """`value` has the state's shape, or is a scalar."""

    @abc.abstractmethod
    def link(
        self,
        turns: Sequence[Turn],
        feeds: Sequence[tuple[Sizes, DType, Blame]],
        earlier: Any,
        timed: bool = False,
    ) -> Program:
        """A program for `turns`. It may extend `earlier`, a program for fewer of their bindings.

        If `timed`, it is also a `timings.Timed`.
        """

    @abc.abstractmethod
    def close(self) -> None: ...

    def require_idle(self) -> None:
        if self.is_busy:
            raise FailedPreconditionError(
                "The session is in the middle of a run. A signal handler may call its get and "
                "request_stop, but may not run or close it."
            )
