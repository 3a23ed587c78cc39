"""`Sweep`, which lends one session to each trial of a study in turn."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any, Self

import optuna

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow_optuna._pruner import Pruner


class Sweep:
    """Holds one monitored session of `graph` for all trials, so that only the first compiles.

    Args:
        hooks: As for `nf.MonitoredSession`. Each trial starts from their first `state_dict`.
        monitor: The reported metric by which trials are pruned. With `None`, none is.
        plugins: As for `nf.MonitoredSession`.
        device: As for `nf.Session`.
        threads: As for `nf.Session`.
    """

    def __init__(
        self,
        graph: nf.Graph,
        hooks: Iterable[Any] = (),
        *,
        monitor: str | None = None,
        plugins: bool = True,
        device: str = "cpu",
        threads: int | None = None,
    ) -> None:
        hooks = list(hooks)
        if any(isinstance(hook, nf.hooks.CheckpointSaver) for hook in hooks):
            raise InvalidArgumentError(
                "A CheckpointSaver's folder holds one job, and each trial of a Sweep is a job of "
                "its own. Call session.save in the trial, or give each trial its own session."
            )
        self._pruner = None if monitor is None else Pruner(None, monitor)
        hooks += [self._pruner] if self._pruner else []
        self._lock = threading.RLock()  # With `n_jobs`, Optuna runs trials on several threads.
        self._device, self._is_lent = device, False
        with contextlib.ExitStack() as closing:
            self._session = closing.enter_context(
                nf.MonitoredSession(graph, hooks, plugins=plugins, device=device, threads=threads)
            )
            self._opened, self._seed = self._session.snapshot(), self._session.job.seed
            closing.pop_all()

    @property
    def value(self) -> float | None:
        """The latest value of `monitor` in the current trial, or `None`."""
        return self._pruner.value if self._pruner else None

    @contextlib.contextmanager
    def session(
        self, trial: optuna.trial.BaseTrial, *, seed: int | None = None
    ) -> Iterator[nf.MonitoredSession]:
        """Lends the session to `trial`, as a new job in the state of a new session with `seed`.

        By default all trials have the same seed. Trials on other threads wait for their turn.
        """
        with self._lock:
            if self._is_lent:
                raise FailedPreconditionError("The Sweep's session is in use by another trial.")
            self._start_job(self._seed if seed is None else seed)
            if self._pruner:
                self._pruner.follow(trial)
            self._is_lent = True
            try:
                yield self._session
                if self._pruner:
                    self._pruner.end(self._session)
            finally:
                self._is_lent = False
                if self._pruner:
                    self._pruner.trial = None

    def close(self) -> None:
        """Ends the hooks, and frees the session."""
        self._session.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._session.__exit__(kind, error, traceback)

    def _start_job(self, seed: int) -> None:
        """Resets the hooks, and takes all else, with a job's id, from a session that is new."""
        session = self._session
        session.restore(self._opened)  # First, since a new session takes `trainable` as it is.
        with nf.Session(session.graph, device=self._device, threads=1, seed=seed) as new:
            start = new.snapshot()
        session.restore(start)
        session.clear_stop()
