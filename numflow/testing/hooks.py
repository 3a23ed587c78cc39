"""Driving a hook through whatever a training script may do."""

from __future__ import annotations

import contextlib
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

import numflow as nf
from numflow._nest import map_leaves

_BATCHES = 24
_CALLS = st.integers(0, 12) | st.sampled_from(["run", "evaluate", "report", "recover"])
_ENDINGS = "close", "stop", "end of data", "error", "failed run"


class _Planted(Exception):
    """The script's own error."""


class _Job:
    """A small regression with dropout, shuffled data, a short last batch and a second dataset."""

    def __init__(self) -> None:
        inputs = np.random.default_rng(0).standard_normal((14, 3), np.float32)
        rows = nf.data.Dataset((inputs, inputs[:, :1] - inputs[:, 1:2]))
        with nf.Graph(seed=0) as self.graph:
            model = nf.nn.Sequential(nf.nn.Dropout(0.25), nf.nn.Dense(1))
            x, y = rows.shuffle().repeat(_BATCHES // 4).batch(4).next()
            self.loss = nf.mean(nf.nn.squared_error(model(x, training=True), y), name="loss")
            self.batch = {x: inputs[:4], y: inputs[:4, :1]}
            self.train = nf.optimizers.SGD(0.05).minimize(self.loss, name="train")
            self.failure = nf.group(self.train, nf.check(self.loss < 0, "planted"))
            x, y = rows.batch(4).next()
            nf.mean(nf.nn.squared_error(model(x, training=False), y), name="val_loss")
        self.variables = self.graph.variables


class _Outage(nf.hooks.Hook):
    """Fails once before a run, when told to."""

    is_armed = False

    def next_due(self, step: int) -> float | None:
        return 0.0 if self.is_armed else None

    def before_session_run(self, run_context: nf.hooks.SessionRunContext) -> None:
        self.is_armed = False
        raise nf.errors.UnavailableError("planted")


def check_hook(
    factory: Callable[[], Any], *, changes_training: bool = False, examples: int = 20
) -> None:
    """Drives new hooks from `factory()` through random runs, loops, stops, errors and resumes.

    The graph has an optimizer, and tensors named "loss" and, on other data, "val_loss". The script
    reports a metric "val_loss". The hook may stop training. It fails the check if it

    - raises, even while closing after the script's own error;
    - leaves a file open;
    - has a state that does not come back whole from a checkpoint;
    - changes the trained values, unless `changes_training`.
    """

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
    @example(calls=["run", "report", "evaluate", 7, "recover"], ending="end of data")
    def script(calls: list[int | str], ending: str) -> None:
        files = _open_files()
        with tempfile.TemporaryDirectory() as folder:
            saved, resume = Path(folder, "saved.safetensors"), list[Any]()
            for _ in range(2):
                job, hook, outage = _Job(), factory(), _Outage()
                hooks = [*(make(hook) for make in resume), hook, outage]
                with (
                    _expecting_planted_errors(),
                    nf.MonitoredSession(job.graph, hooks, plugins=False, threads=1) as session,
                ):
                    for call in calls:
                        _play(session, job, call, outage)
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


class _Resume(nf.hooks.Hook):
    def __init__(self, path: Path, state: Any, hook: Any) -> None:
        self.path, self.state, self.hook, self.is_done = path, state, hook, False

    def after_session_creation(self, session: nf.Session) -> None:
        if not self.is_done:
            self.is_done = True
            session.restore(self.path)
            complaint = "The hook's state did not come back from a checkpoint."
            np.testing.assert_equal(_state_of(self.hook), self.state, complaint)


def _open_files() -> set[str]:
    return {file.path for file in psutil.Process().open_files()}


def _state_of(hook: Any) -> Any:
    def copy(leaf: Any) -> Any:
        return leaf.copy() if isinstance(leaf, np.ndarray) else leaf

    return map_leaves(copy, hook.state_dict()) if hasattr(hook, "load_state_dict") else None


def _play(session: nf.MonitoredSession, job: _Job, call: int | str, outage: _Outage) -> None:
    if isinstance(call, int):
        session.loop(job.train, call)
    elif call == "report":
        session.report({"val_loss": float(session.run(job.loss, job.batch))})
    elif call == "run" and not session.should_stop and session.get("global_step") < _BATCHES:
        session.run(job.train)
    else:
        outage.is_armed = call == "recover"
        session.run(job.loss, job.batch)


def _end(session: nf.MonitoredSession, job: _Job, ending: str) -> None:
    if ending == "stop":
        session.request_stop()
    if ending in ("stop", "end of data"):
        session.loop(job.train)
    if ending == "failed run" and not session.should_stop:
        with contextlib.suppress(nf.errors.OutOfRangeError):
            session.run(job.failure)
    if ending in ("error", "failed run"):
        raise _Planted


@contextlib.contextmanager
def _expecting_planted_errors() -> Iterator[None]:
    try:
        yield
    except (_Planted, nf.errors.InvalidArgumentError) as error:
        if not isinstance(error, _Planted) and "planted" not in str(error):
            raise
        if notes := getattr(error, "__notes__", None):
            raise AssertionError(f"The hook failed after the script's error:{notes[0]}") from error


def _compare_with_plain_training(session: nf.Session, job: _Job) -> None:
    with nf.Session(job.graph, threads=1) as plain:
        plain.loop(job.train, steps := int(session.get("global_step")))
        for variable in job.variables:
            if not np.array_equal(session.get(variable), plain.get(variable)):
                raise AssertionError(
                    f"After {steps} steps, the hook has changed {variable.name!r}. If it is meant "
                    "to, pass changes_training=True."
                )
