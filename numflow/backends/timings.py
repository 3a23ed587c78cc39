"""What a timed program reports of its last launch."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from numflow.compiler.plan import Call, View


class Span(NamedTuple):
    """In nanoseconds of `_system.clock_ns`. Thread 0 runs the session; a GPU's are streams."""

    start: int
    end: int
    thread: int = 0


class Timing(NamedTuple):
    """A kernel that ran.

    Attributes:
        calls: What it computes: one call, unless the back end packs several.
        spans: In order, one for each launch and each part of the work.
        scratch: The bytes that it needs for itself.
    """

    calls: tuple[Call[View], ...]
    spans: list[Span]
    launches: int = 1
    scratch: int = 0


class Timed(Protocol):
    def timings(self) -> list[Timing]:
        """The kernels of the last launch, which was one run, each after those that it needs."""
