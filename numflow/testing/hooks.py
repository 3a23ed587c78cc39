"""Tests a hook by driving it through whatever a training script may do."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from numflow._nest import map_leaves
from numflow.errors import InvalidArgumentError, OutOfRangeError, UnavailableError
from numflow.hooks import Hook, SessionRunContext
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.runtime.session import Session
from numflow.testing.hook_comparisons import compare_hooks
from numflow.testing.hook_jobs import BATCHES, Regression

_CALLS = st.integers(0, 12) | st.sampled_from(["run", "evaluate", "report", "recover", "roll back"])
_ENDINGS = "close", "stop", "end of data", "error", "failed run"


class _ScriptError(Exception):
    """The error that the test's training script raises on purpose."""


class _Outage(Hook):
    """A hook that raises `UnavailableError` before the next run, once `is_armed` is set."""

    is_armed = False

    def next_due(self, step: int) -> float | None:
        return 0.0 if self.is_armed else None

    def before_session_run(self, run_context: SessionRunContext) -> None:
        self.is_armed = False
        raise UnavailableError("planted")


def check_hook(
    factory: Callable[[], Any],
    *,
    changes_training: bool = False,
    examples: int = 20,
    ignore: Collection[str] = (),
) -> None:
    """Drives new hooks from `factory()` through random runs, loops, stops, errors and resumes.

    The graph has an optimizer, and tensors named "loss" and, on other data, "val_loss". The script
    reports a metric "val_loss". The hook may stop training. It fails the check if it

    - raises, even while closing after the script's own error;
    - leaves a file open;
    - has a state that does not come back whole from a checkpoint;
    - changes the trained values, unless `changes_training`;
    - acts otherwise after a resume than in an unbroken job;
    - acts otherwise in its second session than a new hook does.

    The last two compare the variables, the reports, `state_dict` and the hook's public attributes,
    apart from the attributes and reports named in `ignore`. The hook is also run and resumed under
    `Accumulate`, and in a `cycle` of two optimizers unless its `begin` refuses that with a
    `FailedPreconditionError`.
    """
    run_scripts(factory, changes_training, examples)
    compare_hooks(factory, changes_training, [ignore] if isinstance(ignore, str) else ignore)


def run_scripts(factory: Callable[[], Any], changes_training: bool, examples: int) -> None:
    """Drives new hooks through three fixed scripts of calls, and `examples` random ones."""

    @settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
    )
    @given(calls=st.lists(_CALLS, max_size=6), ending=st.sampled_from(_ENDINGS))
    @example(calls=[], ending="close")
    @example(calls=[], ending="error")
    @example(calls=["run", "report", "evaluate", 7, "recover", "roll back"], ending="end of data")
    def script(calls: list[int | str], ending: str) -> None:
        files = _open_files()
        with tempfile.TemporaryDirectory() as folder:
            saved, resume = Path(folder, "saved.safetensors"), list[Any]()
            for _ in range(2):
                job, hook, outage = Regression(rows=14), factory(), _Outage()
                hooks = [*(make(hook) for make in resume), hook, outage]
                with (
                    _expecting_planted_errors(),
                    MonitoredSession(job.graph, hooks, plugins=False, threads=1) as session,
                ):
                    for call in calls:
                        _make_call(session, job, call, outage)
                    if not any(call == "report" for call in calls):
                        session.report({"val_loss": 1.0})
                    session.save(saved)
                    resume = [functools.partial(_Resume, saved, _state_of(hook))]
                    if not changes_training:
                        _compare_with_plain_training(session, job)
                    _end(session, job, ending)
                if left := _open_files() - files:
                    raise AssertionError(f"The hook left {sorted(left)} open.")

    script()


class _Resume(Hook):
    """A hook that restores a checkpoint, and asserts that `hook` has got its `state` back."""

    def __init__(self, path: Path, state: Any, hook: Any) -> None:
        self.path, self.state, self.hook, self.is_done = path, state, hook, False

    def after_session_creation(self, session: Session) -> None:
        if not self.is_done:
            self.is_done = True
            session.restore(self.path)
            complaint = "The hook's state did not come back from a checkpoint."
            np.testing.assert_equal(_state_of(self.hook), self.state, complaint)


def _open_files() -> set[str]:
    return {file.path for file in psutil.Process().open_files()}


def _state_of(hook: Any) -> Any:
    """A copy of the hook's `state_dict`, or `None` if the hook has no state."""

    def copy(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy, hook.state_dict()) if hasattr(hook, "load_state_dict") else None


def _make_call(
    session: MonitoredSession, job: Regression, call: int | str, outage: _Outage
) -> None:
    """Makes one of the script's calls. An int is the number of steps of a loop."""
    if isinstance(call, int):
        session.loop(job.train, call)
    elif call == "report":
        session.report({"val_loss": float(session.run(job.loss, job.batch))})
    elif call == "roll back":
        snapshot = session.snapshot()
        session.loop(job.train, 4)
        session.restore(snapshot)
    elif call == "run" and not session.should_stop and session.get("global_step") < BATCHES:
        session.run(job.train)
    else:
        outage.is_armed = call == "recover"
        session.run(job.loss, job.batch)


def _end(session: MonitoredSession, job: Regression, ending: str) -> None:
    """Ends the script in the way that `ending` names."""
    if ending == "stop":
        session.request_stop()
    if ending in ("stop", "end of data"):
        session.loop(job.train)
    if ending == "failed run" and not session.should_stop:
        with contextlib.suppress(OutOfRangeError):
            session.run(job.failure)
    if ending in ("error", "failed run"):
        raise _ScriptError


@contextlib.contextmanager
def _expecting_planted_errors() -> Iterator[None]:
    """Suppresses the script's deliberate errors, unless a hook failed while handling one."""
    try:
        yield
    except (_ScriptError, InvalidArgumentError) as error:
        if not isinstance(error, _ScriptError) and "planted" not in str(error):
            raise
        if notes := getattr(error, "__notes__", None):
            raise AssertionError(f"The hook failed after the script's error:{notes[0]}") from error


def _compare_with_plain_training(session: Session, job: Regression) -> None:
    """Asserts that a session without hooks trains to the same values in as many steps."""
    with Session(job.graph, threads=1) as plain:
        plain.loop(job.train, steps := int(session.get("global_step")))
        for variable in job.variables:
            if not np.array_equal(session.get(variable), plain.get(variable)):
                raise AssertionError(
                    f"After {steps} steps, the hook has changed {variable.name!r}. If it is meant "
                    "to, pass changes_training=True."
                )
