"""Compares a resumed hook with an unbroken one, and a reused hook with a new one.

Each is driven through one fixed script, and leaves a `Trace`. A sound hook may keep times, paths
and other values that no two runs share, so only what two unbroken runs agree on is compared.
"""

from __future__ import annotations

import collections
import copy
import functools
import inspect
import itertools
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from numflow.errors import FailedPreconditionError
from numflow.hooks import CheckpointSaver, Hook, NoHookTrigger
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.runtime.session import Session
from numflow.testing.hook_jobs import ACCUMULATE, CYCLE, PLAIN, Regression

# An int is a loop's steps, a float is reported as "val_loss", and "run" is one training run, which
# under `Accumulate` leaves the window open. The metric improves, stays level, and improves again.
_SCRIPT = 2, 4.0, 3, 2.0, 2, 3.0, "run", 2, 3.5, 1, 2.5, 3, 3.0, 2, 2.75, 2, 1.5, 2, 2.25, 3, 5.0
# The places in the script at which the job is saved, and resumed by a new hook.
_BREAKS = {PLAIN: (7, 17), ACCUMULATE: (7,), CYCLE: (7,)}
_VARIABLE, _REPORT, _STATE, _ATTRIBUTE = "variable", "report", "state_dict", "attribute"
_MISSING = "nothing"

Key = tuple[Any, ...]  # One of the four kinds above, a name, and any indices into the value.


class Trace(Hook):
    """What a hook did in the script. It joins the sessions, to hear their reports.

    Attributes:
        values: The final variables, every report, and the hook's final state and attributes.
        at_start: The hook's attributes when its first session had opened.
        has_deadlines: Whether the hook is due by the clock.
        has_restored: Whether the hook brought back an earlier job, as a saver does.
    """

    def __init__(self) -> None:
        self.values: dict[Key, Any] = {}
        self.at_start: dict[Key, Any] = {}
        self.has_deadlines = self.has_restored = False
        self._is_listening = True

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        for name, value in metrics.items() if self._is_listening else ():
            self.values.update(_plain_data((_REPORT, name, f"step {step}"), value, session.job.id))

    def follow(
        self, hook: Any, job: Regression, start: int = 0, end: int = len(_SCRIPT), folder: str = ""
    ) -> bool:
        """Runs a part of the script in a new session, and says whether the script is over.

        It resumes from `folder` if it has a `start`, and saves there unless the script is over.
        """
        resumes = [CheckpointSaver(Path(folder, str(start)), NoHookTrigger())] if start else []
        hooks, self._is_listening = [hook, self, *resumes], True
        with MonitoredSession(job.graph, hooks, plugins=False, threads=1) as session:
            if not start:
                self.has_restored = session.get("global_step") != 0
                self.at_start = dict(_attributes(hook, session.job.id))
            for call in _SCRIPT[start:end]:
                if session.should_stop:
                    break
                if isinstance(call, float):
                    session.report({"val_loss": call * job.scale})
                elif isinstance(call, int):
                    session.loop(job.targets, call)
                else:
                    session.run(job.train)
                self.has_deadlines |= _has_deadline(hook, session)
            job_id, step = session.job.id, session.get("global_step")
            if end < len(_SCRIPT) and not session.should_stop:
                session.save(Path(folder, str(end), f"checkpoint-{step}.safetensors"))
                self._is_listening = False  # An unbroken job has no final firings here.
                return False
            self.values |= {(_VARIABLE, v.name): session.get(v) for v in job.variables}
            if hasattr(hook, "load_state_dict"):
                self.values.update(_plain_data((_STATE, ""), hook.state_dict(), job_id))
            self.values.update(_attributes(hook, job_id))
        return True


def compare_hooks(
    factory: Callable[[], Any], changes_training: bool, ignore: Collection[str]
) -> None:
    """Makes the comparisons for each kind of job, and raises `AssertionError` at a difference."""
    for kind in PLAIN, ACCUMULATE, CYCLE:
        try:
            comparison = _Comparison(factory, kind, ignore)
        except FailedPreconditionError as error:
            if kind == CYCLE and "in begin of" in "".join(getattr(error, "__notes__", ())):
                continue  # A hook may refuse a graph that has several optimizers.
            raise
        if not changes_training:
            comparison.with_no_hook()
        comparison.with_resumed_hook()
        if kind == PLAIN:
            comparison.with_reused_hook()


class _Comparison:
    """Compares the trace of a new hook in an unbroken job with traces made in other ways."""

    def __init__(self, factory: Callable[[], Any], kind: str, ignore: Collection[str]) -> None:
        self._factory, self._kind, self._ignore = factory, kind, ignore
        self._hook, self._job = factory(), Regression(kind)
        self._first = self._unbroken(self._hook, self._job)

    def with_no_hook(self) -> None:
        first = self._first.values
        expected = _weights_without_hooks(self._kind, int(first[_VARIABLE, "global_step"]))
        for name, value in expected.items():
            if not _is_same(value, first[_VARIABLE, name]):
                raise AssertionError(
                    f"With {self._kind}, the hook has changed {name!r}. If it is meant to, pass "
                    "changes_training=True."
                )

    def with_resumed_hook(self) -> None:
        def resumed() -> Trace:
            trace, places = Trace(), (0, *_BREAKS[self._kind], len(_SCRIPT))
            with tempfile.TemporaryDirectory() as folder:
                for start, end in itertools.pairwise(places):
                    if trace.follow(self._factory(), Regression(self._kind), start, end, folder):
                        break
            return trace

        if not self._first.has_deadlines:  # Such a hook starts its clock again in each session.
            advice = "Keep what it needs in state_dict, and restore it in load_state_dict"
            self._compare(resumed, "a resumed hook", advice, is_resumed=True)

    def with_reused_hook(self) -> None:
        def on_another_graph() -> Trace:
            # Lower losses in the first job make a best value that is left over show in the second.
            Trace().follow(hook := self._factory(), Regression(self._kind, scale=0.125))
            return self._unbroken(hook)

        again, advice = lambda: self._unbroken(self._hook, self._job), "Reset its state in begin"
        self._compare(on_another_graph, "a hook that has served another graph", advice)
        self._compare(again, "a hook in its second session", advice)

    def _unbroken(self, hook: Any, job: Regression | None = None) -> Trace:
        (trace := Trace()).follow(hook, job or Regression(self._kind))
        return trace

    def _compare(
        self, make: Callable[[], Trace], subject: str, advice: str, is_resumed: bool = False
    ) -> None:
        """Raises if `make()` differs from the first trace, in a way that is not chance."""
        first, keys = self._first.values, None
        for _ in range(2):  # A rounded time may agree twice by chance, but hardly three times.
            trace = make()
            found = [] if trace.has_restored else _differences(first, trace.values)
            keys = [key for key in found if keys is None or key in keys]
            keys = [key for key in keys if key[1] not in self._ignore]
            if is_resumed:
                keys = [key for key in keys if not self._may_start_afresh(key, trace)]
            elif self._is_stateless:  # A dict by step may keep the first session's final firing.
                keys = [key for key in keys if key in first or key[0] != _ATTRIBUTE or not key[2:]]
            if not keys:
                return
            chance = _differences(first, self._unbroken(self._factory()).values)
            keys = [key for key in keys if key not in chance]
            if is_resumed and self._is_stateless and any(key[0] == _ATTRIBUTE for key in chance):
                # A hook with a clock and no state measures its own session.
                keys = [key for key in keys if key[0] != _ATTRIBUTE]
            if not keys:
                return
        assert keys
        kind, name, *indices = key = keys[0]
        place = " ".join(filter(None, (kind, name))) + "".join(f"[{x}]" for x in indices)
        if kind in (_ATTRIBUTE, _REPORT):
            advice += f"; or if it is meant to differ, pass ignore=[{name!r}]"
        got, wanted = (" ".join(str(x.get(key, _MISSING)).split()) for x in (trace.values, first))
        raise AssertionError(
            f"With {self._kind}, {subject} differs from a new one that is never interrupted: the "
            f"{place} is {got}, not {wanted}. {advice}."
        )

    @property
    def _is_stateless(self) -> bool:
        return not hasattr(self._hook, "load_state_dict")

    def _may_start_afresh(self, key: Key, resumed: Trace) -> bool:
        """Whether a sound hook may have another value for `key` after a resume."""
        first = self._first
        if key[0] == _REPORT:  # A session's first firing may only start a measurement.
            return key not in resumed.values
        if key[0] != _ATTRIBUTE:
            return False
        if _is_same(first.at_start.get(key, _MISSING), first.values.get(key, _MISSING)):
            return True  # Training does not change it. It may be where the session began.
        # A hook without state may keep a list or dict of what it has seen in its own session.
        return self._is_stateless and len(key) > 2 and _is_a_log(key[:2], first, resumed)


@functools.cache
def _weights_without_hooks(kind: str, last_step: int) -> dict[str, Any]:
    """The model's weights once a plain session has followed the script up to `last_step`."""
    job = Regression(kind)
    with Session(job.graph, threads=1) as session:
        for call in _SCRIPT:
            left = max(last_step - int(session.get("global_step")), 0)
            if isinstance(call, int):
                session.loop(job.targets, min(call, left))
            elif call == "run" and left:
                session.run(job.train)
        return {variable.name: session.get(variable) for variable in job.model.variables}


def _is_a_log(attribute: Key, whole: Trace, part: Trace) -> bool:
    """Whether the items of an attribute in `part` are the last of those in `whole`."""
    every, last = ([v for k, v in x.values.items() if k[:2] == attribute] for x in (whole, part))
    return len(last) < len(every) and all(map(_is_same, reversed(every), reversed(last)))


def _has_deadline(hook: Any, session: Session) -> bool:
    if not hasattr(hook, "next_due"):
        return False
    step = int(session.get("global_step"))
    due = hook.next_due(step) if inspect.signature(hook.next_due).parameters else hook.next_due()
    return isinstance(due, float) and due > 0


def _attributes(hook: Any, job_id: str) -> Iterator[tuple[Key, Any]]:
    for name, value in getattr(hook, "__dict__", {}).items():
        if not name.startswith("_"):
            yield from _plain_data((_ATTRIBUTE, name), value, job_id)


def _plain_data(key: Key, value: Any, job_id: str) -> Iterator[tuple[Key, Any]]:
    """Yields copies of the numbers, strings and arrays in `value`, and no file, lock or tensor."""
    if isinstance(value, str):
        yield key, value.replace(job_id, "<job>")
    elif value is None or isinstance(value, int | float | np.generic | np.ndarray):
        yield key, copy.copy(value)
    elif isinstance(value, Mapping | list | tuple | collections.deque) and len(key) < 16:
        for index, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if isinstance(index, str | int | float | tuple | np.generic):
                yield from _plain_data((*key, index), item, job_id)


def _differences(a: Mapping[Key, Any], b: Mapping[Key, Any]) -> Sequence[Key]:
    return [key for key in {**a, **b} if not _is_same(a.get(key, _MISSING), b.get(key, _MISSING))]


def _is_same(a: Any, b: Any) -> bool:
    a, b = np.asarray(a), np.asarray(b)
    return bool(np.array_equal(a, b, equal_nan=a.dtype.kind == b.dtype.kind == "f"))
