"""Recording a traced run: its native parts, its host ops and their waits."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numflow import _system
from numflow._memory import Array
from numflow.backends.timings import Span
from numflow.compiler.request import Request
from numflow.graph.core import Graph, Tensor
from numflow.runtime.executable import Executable
from numflow.runtime.options import asks_for_metadata
from numflow.tracing import metadata
from numflow.tracing.flow import Flow, HostCall, Launch, Step

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


class Recorder:
    """Collects the times of one run. They are analysed afterwards, so as not to distort them."""

    def __init__(self) -> None:
        self._events: list[Launch | HostCall] = []
        self._waits: list[Span] = []

    def run(self, executable: Executable, request: Request, arrays: Sequence[Array]) -> list[Any]:
        """Runs a timed executable, records its kernels, and returns what it fetches."""
        results = executable.run(arrays)
        instance, timings, views = executable.timings()
        fed = [(x, array.shape) for x, array in zip(request.feeds, arrays, strict=True)]
        fetched = list(zip(request.fetches, views, strict=True))
        self._events.append(Launch(instance, timings, fed, fetched))
        return results

    def note_wait(self, start: int) -> None:
        """Records that a host op has waited from `start` until now."""
        self._waits.append(Span(start, _system.clock_ns()))

    def note_call(self, node: Tensor, result: Any, start: int) -> None:
        """Records that a host op has run from `start` until now."""
        span = Span(start, _system.clock_ns())
        shape = result.shape if isinstance(result, np.ndarray) else ()
        self._events.append(HostCall(node, span, self._waits, shape))
        self._waits = []

    def steps(self, graph: Graph) -> list[Step]:
        flow = Flow(graph)
        for event in self._events:
            if isinstance(event, Launch):
                flow.add_launch(event)
            else:
                flow.add_host_call(event)
        return flow.steps


@contextlib.contextmanager
def recording(
    graph: Graph, device_label: str, options: RunOptions | None, run_metadata: RunMetadata
) -> Iterator[Recorder | None]:
    """Wraps a run, and fills `run_metadata` after it. Yields a recorder if `options` need one."""
    run_metadata.Clear()
    if options is None or not asks_for_metadata(options):
        yield None
    else:
        yield (recorder := Recorder())
        metadata.fill(run_metadata, options, recorder.steps(graph), device_label)
