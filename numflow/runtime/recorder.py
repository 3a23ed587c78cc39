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
from numflow.graph.tensor import Tensor
from numflow.runtime.options import asks_for_metadata
from numflow.tracing import metadata
from numflow.tracing.flow import Flow, HostCall, Launch, Step

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions
    from numflow.runtime.engine import Engine


class Recorder:
    """While the run lasts it only collects times, so that a trace does not show its own making."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._events: list[Launch | HostCall] = []
        self._waits: list[Span] = []

    def run_natively(self, request: Request, arrays: Sequence[Array]) -> list[Any]:
        executable = self._engine.executable(((request, 1),), arrays, timed=True)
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

    def steps(self) -> list[Step]:
        flow = Flow(self._engine.graph)
        for event in self._events:
            if isinstance(event, Launch):
                flow.add_launch(event)
            else:
                flow.add_host_call(event)
        return flow.steps


@contextlib.contextmanager
def recording(
    engine: Engine, options: RunOptions | None, run_metadata: RunMetadata
) -> Iterator[Recorder | None]:
    """Around a run. It gives a recorder if `options` ask for anything."""
    run_metadata.Clear()
    if options is None or not asks_for_metadata(options):
        yield None
    else:
        yield (recorder := Recorder(engine))
        metadata.fill(run_metadata, options, recorder.steps(), engine.device.label)
