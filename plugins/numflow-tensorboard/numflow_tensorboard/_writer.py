"""One session's event file, in a run's directory.

TensorBoard's own writer starts a thread, imports TensorFlow if it is installed, and computes
checksums in Python, so only its messages are used.
"""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog, TaggedRunMetadata

from numflow_tensorboard._records import framed, records_in
from numflow_tensorboard._summaries import summary_of


class Writer:
    """The file is open only during a write. Call `resume` before the first `add_summaries`."""

    def __init__(self, directory: Path, graph_def: Any) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self._is_first_start = not any(directory.glob("*tfevents*"))
        # TensorBoard reads files in the order of their names, and a restart can take under 1 s.
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self._path = directory / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}"
        self._path.touch(exist_ok=False)
        self._resumed_at = self._last_step = 0
        self._tags: set[str] = set()
        self._graph = Event(graph_def=graph_def.SerializeToString())
        self.add(Event(file_version="brain.Event:2"), self._graph)

    def add(self, *events: Any) -> None:
        """Adds events of any kind: all of them, or none if the disk is full."""
        for event in events:
            event.wall_time = time.time()
        content = b"".join(framed(event.SerializeToString()) for event in events)
        with self._path.open("r+b", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError as error:
                file.truncate(size)
                raise OSError(error.errno, error.strerror, str(self._path)) from None

    def resume(self, step: int) -> None:
        """Hides what came after `step`, which is about to be written again. Step 0 is a new run."""
        hides_graph = not (step or self._is_first_start)  # The graph counts as part of step 0.
        self.add(_start(step + 1 if step else 0), *[self._graph] * hides_graph)
        self._is_first_start = False
        self._resumed_at = self._last_step = step

    def add_summaries(self, step: int, arrays: Mapping[str, NDArray[Any]]) -> None:
        if step < self._last_step:
            self.resume(step)
        values = [summary_of(tag, array) for tag, array in arrays.items()]
        if step == self._resumed_at != 0:  # These may have been written before the restart, too.
            merged = {value.tag: value for value in [*self._shown_at(step), *values]}
            self.add(_start(step), Event(step=step, summary={"value": merged.values()}))
        else:
            self.add(Event(step=step, summary={"value": values}))
        self._last_step = step

    def add_trace(self, step: int, run_metadata: Any) -> None:
        """A file holds each tag once, so a step that is made again keeps its first trace."""
        if (tag := f"step_{step}") not in self._tags:
            tagged = TaggedRunMetadata(tag=tag, run_metadata=run_metadata.SerializeToString())
            self.add(Event(step=step, tagged_run_metadata=tagged))
            self._tags.add(tag)

    def _shown_at(self, step: int) -> list[Any]:
        values: list[Any] = []
        for path in sorted(filter(Path.is_file, self._path.parent.glob("*tfevents*"))):
            for event in map(Event.FromString, records_in(path)):
                if event.session_log.status == SessionLog.START and event.step <= step:
                    values.clear()
                elif event.step == step:
                    values += event.summary.value
        return values


def _start(step: int) -> Any:
    """Tells TensorBoard to forget all that it has read from `step` on."""
    return Event(step=step, session_log=SessionLog(status=SessionLog.START))
