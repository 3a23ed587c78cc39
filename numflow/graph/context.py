"""What the calling thread is building: which graph, in which layer, on behalf of which node."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

T = TypeVar("T")

GRAPHS: ContextVar[tuple[Any, ...]] = ContextVar("graphs", default=())  # Innermost last.
SCOPE: ContextVar[str] = ContextVar("scope", default="")  # A layer's path and a slash.
SOURCE: ContextVar[Any] = ContextVar("source", default=None)  # The `source` of new nodes.
# While a hook builds: takes a new variable's graph, the variable and its name, and returns the
# variable whose place it is to take, if any.
ADOPT: ContextVar[Callable[..., Any] | None] = ContextVar("adopt", default=None)
# While an `Ensemble` builds: takes a new variable and its name, and says whether it has made the
# variable a stand-in for one row of a stacked variable, which is then the stand-in's only input.
STACK: ContextVar[Callable[..., bool] | None] = ContextVar("stack", default=None)


class TraceRecord:
    """What layers report while `nf.function` traces a function.

    Attributes:
        new_layers: The layers that were created during the trace.
        lasting: The variables made by older layers, which later traces will find again.
        undo: Functions that make the layers built during the trace unbuilt again.
    """

    def __init__(self) -> None:
        self.new_layers: list[object] = []
        self.lasting: set[object] = set()
        self.undo: list[Callable[[], None]] = []


TRACE: ContextVar[TraceRecord | None] = ContextVar("trace", default=None)


class setting(Generic[T]):
    """A context manager that gives the context variable `variable` the value `value`.

    It is entered for every node that is differentiated or compiled, and a class is faster than
    `contextlib.contextmanager`.
    """

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)
