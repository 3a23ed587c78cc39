"""Writes one session's event file, in the directory of a TensorBoard run.

TensorBoard's own writer starts a thread, imports TensorFlow if it is installed, and computes
checksums in Python, so only TensorBoard's message classes are used.
"""

from __future__ import annotations

import itertools
import os
import re
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from tensorboard.compat.proto.event_pb2 import Event, SessionLog, TaggedRunMetadata

import numflow as nf
from numflow_tensorboard._records import framed, records_in
from numflow_tensorboard._summaries import summary_of

_JOB = re.compile(r"\.([0-9a-f]{16})$")  # The job's id ends a file's name. Old files have none.


class EventWriter:
    """Writes the events of `job`, which is now at `step`.

    The file is open only during a write.

    Attributes:
        directory: The job's run: `root`, or a folder in it if `root` is another job's.
        last_step: The step of the last point that TensorBoard shows, or -1.
        resumed_at: The step to which the job last went back. New points of that step replace old
            ones with the same tags.
    """

    def __init__(self, root: Path, job: nf.Job, step: int, graph_def: Any) -> None:
        self.job, self._tags = job.id, set[str]()
        is_resumed = any(root.glob(f"*.{job.id}"))
        self._path = _new_file(root / job.id if _is_taken(root, job) else root, job.id)
        if self._path.parent == root and not is_resumed and len(_jobs_in(root) - {None}) > 1:
            self._path.unlink()  # Another job started at the same moment.
            self._path = _new_file(root / job.id, job.id)
        self.directory = self._path.parent
        self._graph = Event(graph_def=graph_def.SerializeToString())
        self.last_step = max((event.step for event in self._shown()), default=-1)
        self.resumed_at = step if self.last_step >= 0 else None
        # TensorBoard discards nothing at a run's first START event. So a harmless one is written
        # here, and later ones take effect.
        _append(self._path, [self._graph, _start(max(self.last_step, 0) + 1)])

    def train_from(self, step: int) -> None:
        """Moves the points after `step`, which training will write again, to a run of their own."""
        if step < self.last_step:
            folders = (self.directory / f"abandoned-{number}" for number in itertools.count(1))
            aside = _new_file(next(x for x in folders if not x.exists()), self.job)
            aside.chmod(self._path.stat().st_mode & 0o666)
            _append(aside, [event for event in self._shown() if event.step > step])
            _append(self._path, [_start(step + 1)])
            self.resumed_at = self.last_step = step

    def add_summaries(self, step: int, arrays: Mapping[str, NDArray[Any] | str]) -> None:
        """Writes the values of one step, in place of earlier ones with the same step and tag."""
        values = [summary_of(tag, array) for tag, array in arrays.items()]
        if step >= self.last_step and step != self.resumed_at:
            _append(self._path, [Event(step=step, summary={"value": values})])
            self.last_step = step
            return
        # TensorBoard takes points only in order and once each, so those from here on are rewritten.
        later = [event for event in self._shown() if event.step >= step]
        here = [value for event in later if event.step == step for value in event.summary.value]
        merged = {value.tag: value for value in [*here, *values]}
        events = [_start(step), *[self._graph] * (step == 0)]  # The graph is a part of step 0.
        events.append(Event(step=step, summary={"value": merged.values()}))
        _append(self._path, events + [event for event in later if event.step > step])
        self.last_step = max(self.last_step, step)

    def add_trace(self, step: int, run_metadata: Any) -> None:
        """Writes a step's trace.

        A file may hold each tag only once, so a step that is repeated keeps its first trace.
        """
        if (tag := f"step_{step}") not in self._tags:
            tagged = TaggedRunMetadata(tag=tag, run_metadata=run_metadata.SerializeToString())
            _append(self._path, [Event(step=step, tagged_run_metadata=tagged)])
            self._tags.add(tag)

    def _shown(self) -> list[Any]:
        """The summary events that TensorBoard shows for this run."""
        shown: list[Any] = []
        for path in _event_files(self.directory):
            for event in map(Event.FromString, records_in(path)):
                if event.session_log.status == SessionLog.START:
                    shown = [kept for kept in shown if kept.step < event.step]
                elif event.summary.value:
                    shown.append(event)
        return shown


def _event_files(directory: Path) -> list[Path]:
    return sorted(filter(Path.is_file, directory.glob("*tfevents*")))


def _jobs_in(directory: Path) -> set[str | None]:
    """The ids of the jobs with events in `directory`. `None` stands for files with no id."""
    matches = (_JOB.search(path.name) for path in _event_files(directory))
    return {match[1] if match else None for match in matches}


def _is_taken(root: Path, job: nf.Job) -> bool:
    """Whether the events in `root` are another job's.

    Events with no id may belong to `job` itself, if it began before jobs had ids.
    """
    jobs = _jobs_in(root)
    is_free = jobs <= ({None} if job.predates_ids else set()) and not (root / job.id).is_dir()
    return not (job.id in jobs or is_free)


def _new_file(directory: Path, job: str) -> Path:
    """Creates an event file for `job`, with the permissions of the run's last file."""
    directory.mkdir(parents=True, exist_ok=True)
    # TensorBoard reads files in the order of their names, and a restart can take under 1 s.
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    path = directory / f"events.out.tfevents.{seconds}.{nanoseconds:09}.{os.getpid()}.{job}"
    earlier = _event_files(directory)
    path.touch(earlier[-1].stat().st_mode & 0o666 | 0o200 if earlier else 0o666, exist_ok=False)
    _append(path, [Event(file_version="brain.Event:2")])
    return path


def _append(path: Path, events: list[Any]) -> None:
    """Adds all of `events`, or none if the disk is full."""
    for event in events:
        event.wall_time = event.wall_time or time.time()
    content = b"".join(framed(event.SerializeToString()) for event in events)
    with path.open("r+b", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        try:
            while content:
                content = content[file.write(content) :]
        except BaseException:
            file.truncate(size)
            raise


def _start(step: int) -> Any:
    """A START event, which makes TensorBoard discard all that it has read from `step` on."""
    return Event(step=step, session_log=SessionLog(status=SessionLog.START))
