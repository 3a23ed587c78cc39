"""What a timed program reports of its last launch."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from numflow.compiler.plan import Call, View


class Span(NamedTuple):
    """A period of work, in nanoseconds of `_system.clock_ns`.

    Thread 0 is the one that runs the session. On a GPU, `thread` is the number of a stream.
    """

    start: int
    end: int
    thread: int = 0


class Timing(NamedTuple):
    """When one kernel ran, and what it computed.

    Attributes:
        calls: What the kernel computes: one call, unless the back end packs several.
        spans: In order, one for each launch and each part of the work.
        scratch: The bytes of scratch memory that the kernel needs.
    """

    calls: tuple[Call[View], ...]
    spans: list[Span]
    launches: int = 1
    scratch: int = 0


class Timed(Protocol):
    """A program that records when its kernels run."""

    def timings(self) -> list[Timing]:
        """The kernels of the last launch, which was one run, in an order of their dependencies."""
