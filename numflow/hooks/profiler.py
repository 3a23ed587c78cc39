"""The hook that traces steps of training to files."""

from __future__ import annotations

import copy
import itertools
import json
import numbers
import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError
from numflow.files import explaining, writing
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.spec import Hook
from numflow.hooks.triggers import HookTrigger
from numflow.runtime.checkpoints.file_format import as_path
from numflow.runtime.session import Session
from numflow.timeline import chrome_trace
from numflow.tracing.metadata import join

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

MAX_RUNS_IN_A_STEP = 256  # A job that never advances the step must not be traced for ever.


class Profiler(Hook):
    """Traces the step that fires `trigger`, and those after it up to `steps` in all.

    A step is every training run since the last update, such as each of its micro-batches. The hook
    writes `trace-<first step>.pb`, which is a `RunMetadata`, and `trace-<first step>.json`, which
    is a Chrome trace, to `directory`. A trigger that fires during a trace is ignored. An earlier
    trace of that step moves to `trace-<first step>.1.pb`, or the next free number.
    """

    declares_all_metrics = defers_ctrl_c = True
    _room: int  # How many more runs may be traced before the next update.

    def __init__(
        self, directory: str | os.PathLike[str], trigger: HookTrigger, *, steps: int = 1
    ) -> None:
        if not isinstance(trigger, HookTrigger):
            raise InvalidArgumentError(
                f"Expected a trigger, such as StepHookTrigger(100), not {trigger!r}."
            )
        self.directory, self.trigger = as_path(directory), trigger
        self.steps = integer("steps", steps, 1)
        self._last_fired: float | None = None
        self._clear()

    def after_session_creation(self, session: Session) -> None:
        with explaining(f"make the directory {self.directory}"):
            self.directory.mkdir(parents=True, exist_ok=True)
        self._last_fired = None
        self._clear()

    def after_restore(self, session: Session, step: int) -> None:
        self.end(session)  # A trace holds consecutive steps, so a restore ends it.
        self._clear()

    def next_due(self, step: int) -> int | float | None:
        due = self._due(step)
        # A deadline in the past also makes the hook due for the micro-batches before the update.
        is_next = isinstance(due, numbers.Integral) and due <= step + 1
        return 0.0 if is_next and self._room else due

    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        if not run_context.trains or (run_context.max_advance == 0 and not self._room):
            return None
        from numflow.proto import RunOptions  # Importing protobuf is slow.

        everything = RunOptions(trace_level=RunOptions.FULL_TRACE, output_partition_graphs=True)
        return SessionRunArgs(options=everything)

    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        step, due = run_context.current_step, self._due(run_context.step)
        has_advanced = step != run_context.step
        if run_result.run_metadata is None or not (has_advanced or self._room):
            return
        # The caller may own the metadata, and reuse it.
        self._runs.append(copy.deepcopy(run_result.run_metadata))
        self._room = MAX_RUNS_IN_A_STEP - 1 if has_advanced else self._room - 1
        if not has_advanced:
            return
        if due is None or (time.monotonic() if isinstance(due, float) else step) < due:
            self._clear()
            return
        self._traced.append(step)
        if len(self._traced) == self.steps:
            self._write(run_context.session)

    def end(self, session: Session) -> None:
        if self._traced:
            self._write(session)

    def on_error(self, session: Session, error: BaseException) -> None:
        self.end(session)

    def _due(self, step: int) -> int | float | None:
        return step + 1 if self._traced else self.trigger.next_due(step, self._last_fired)

    def _write(self, session: Session) -> None:
        """Joins the runs of the current trace, and writes the trace's two files."""
        whole, stem = join(self._runs), f"trace-{self._traced[0]}"
        self._clear()
        whole.session_metadata.name = session.job.id
        chrome = chrome_trace(whole)
        contents = {".pb": whole.SerializeToString(), ".json": json.dumps(chrome).encode()}
        with explaining(f"write a trace to {self.directory}"):
            self.directory.mkdir(parents=True, exist_ok=True)
            earlier = _move_aside(self.directory, stem, list(contents))
            for suffix, content in contents.items():
                path, like = (self.directory / f"{name}{suffix}" for name in (stem, earlier))
                with writing(path, "b", like=like) as file:
                    file.write(content)
        self._last_fired = time.monotonic()

    def _clear(self) -> None:
        self._traced: list[int] = []  # The steps of the current trace.
        self._runs: list[RunMetadata] = []
        self._room = MAX_RUNS_IN_A_STEP - 1


def _move_aside(directory: Path, stem: str, suffixes: list[str]) -> str:
    """Renames any files called `stem` to the first free numbered stem, which it returns."""
    stems = (f"{stem}.{number}" for number in itertools.count(1))
    free = next(x for x in stems if not any((directory / f"{x}{s}").exists() for s in suffixes))
    for suffix in suffixes:
        if (path := directory / f"{stem}{suffix}").is_file():
            path.rename(directory / f"{free}{suffix}")
    return free
