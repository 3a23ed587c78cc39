"""One traced run: its native parts, its host ops and their waits."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from numflow._memory import Array
from numflow.backends.timings import Span
from numflow.compiler.passes.lower import Request
from numflow.graph.graph import Graph
from numflow.graph.tensor import Tensor
from numflow.runtime.executable import Executable
from numflow.runtime.options import asks_for_metadata
from numflow.tracing import metadata
from numflow.tracing.flow import Flow, HostCall, Launch, Step

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


class Recorder:
    """While the run lasts it only collects times, so that a trace does not show its own making."""

    def __init__(self) -> None:
        self._events: list[Launch | HostCall] = []
        self._waits: list[Span] = []

    def run(self, executable: Executable, request: Request, arrays: Sequence[Array]) -> list[Any]:
        """Runs a timed executable, records its kernels, and returns what it fetches."""
        results = executable.run(arrays)
        timings, views = executable.timings()
        fed = [(x, array.shape) for x, array in zip(request.feeds, arrays, strict=True)]
        self._events.append(Launch(timings, fed, list(zip(request.fetches, views, strict=True))))
        return results

    def note_wait(self, start: int) -> None:
        """A host op has been waiting since `start`."""
        self._waits.append(Span(start, time.monotonic_ns()))

    def note_call(self, node: Tensor, result: Any, start: int) -> None:
        """A host op has been running since `start`."""
        span = Span(start, time.monotonic_ns())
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
    """Around a run. It gives a recorder if `options` ask for anything."""
    run_metadata.Clear()
    if options is None or not asks_for_metadata(options):
        yield None
    else:
        yield (recorder := Recorder())
        metadata.fill(run_metadata, options, recorder.steps(graph), device_label)
