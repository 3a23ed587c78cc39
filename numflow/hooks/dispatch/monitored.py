"""The session that calls hooks."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from numflow import _nest
from numflow.errors import (
    CancelledError,
    FailedPreconditionError,
    OutOfRangeError,
    UnavailableError,
)
from numflow.graph.graph import Graph
from numflow.graph.node import Node
from numflow.hooks import plateau
from numflow.hooks.dispatch import lookahead, states
from numflow.hooks.dispatch.bare import BareSession
from numflow.hooks.dispatch.hook_list import Roster
from numflow.hooks.dispatch.monitoring import Monitoring
from numflow.hooks.dispatch.runner import Runner
from numflow.hooks.logger import log
from numflow.hooks.run import SessionRunArgs
from numflow.hooks.stopping import OwnStopAtStep
from numflow.runtime import options as run_options
from numflow.runtime import requests
from numflow.runtime.executable import EndOfData
from numflow.runtime.loop import Loop
from numflow.runtime.replicas import PeersOutOfData
from numflow.runtime.session import Session, check_settings

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

RETRY_PAUSES = 0.0, 0.05, 0.2, 0.5, 2.0  # In seconds, for failures with no progress between them.


class MonitoredSession(BareSession):
    """A session that calls `hooks`, and then installed plugins unless `plugins` is False.

    A hook may be given by its name. Use the session in a `with` block. The end of the training
    data leaves the block quietly; any other exception, such as the end of held-out data, goes to
    the hooks' `on_error` and on to the caller.
    """

    _belongs_to_hooks = False
    _training: Monitoring

    def __init__(
        self,
        graph: Graph,
        hooks: Iterable[Any] = (),
        *,
        plugins: bool = True,
        device: str = "cpu",
        threads: int | None = None,
        seed: int | None = None,
    ) -> None:
        check_settings(graph, device, threads, seed)
        self._roster = Roster(hooks, plugins)
        parts, known = states.parts_for(self._roster.hooks), len(graph._state)
        with graph:
            self._roster.tell("begin", graph)
        graph._bookkeeping.update(graph._state[known:])  # Hooks' variables are not the model's.
        engine = Session(graph, device=device, threads=threads, seed=seed)._engine
        engine.keeps_results = self._roster.has_end
        engine.parts |= parts
        own = [x.hook for x in self._roster.hooks]
        super().__init__(engine, Monitoring(self._on_metrics, hooks=own))
        self._bare = BareSession(engine, self._training)
        self._runner = Runner(self._roster, self._bare)
        # Parsed arguments, kept because a script repeats its call.
        self._latest: tuple[Any, ...] = None, None, None, SessionRunArgs()
        self._failures, self._furthest_failure = 0, -1
        self._checked_loop: Loop | None = None
        if self._roster.has_savers:
            self._runner.ctrl_c.install()
        try:
            try:
                self._roster.open(self._bare)
            except UnavailableError as error:
                self._recover(error)
        except BaseException as error:
            self._finish(error)
            raise

    @property
    def should_stop(self) -> bool:
        """Whether a stop was requested, training data has ended or the session is closed."""
        engine = self._engine
        with engine.lock:
            if not (engine.is_closed or engine.stop_requests):
                self._roster.schedule(engine.step)  # Asking may make a hook stop.
            self._restore_best(is_asked=True)
            return bool(engine.is_closed or engine.stop_requests or self._training.ended)

    def run(
        self,
        fetches: Any = None,
        feeds: Mapping[Any, Any] | None = None,
        *,
        targets: Any = (),
        options: RunOptions | None = None,
        run_metadata: RunMetadata | None = None,
    ) -> Any:
        """As `Session.run`, with the hooks that are due. After a stop, a run may not train."""
        engine = self._engine
        if options is not None or run_metadata is not None:
            run_options.check(options, run_metadata)
        is_plain = (
            feeds is None
            and options is None
            and run_metadata is None
            and type(targets) is tuple
            and not targets
        )
        request, nodes, values, args = self._latest
        if not (is_plain and isinstance(fetches, Node) and fetches is args.fetches):
            request, nodes, values = requests.prepare(engine.graph, fetches, feeds, targets)
            args = SessionRunArgs(fetches, feeds, targets, options, run_metadata is not None)
            if is_plain:
                self._latest = request, nodes, values, args
        with engine.lock:
            engine.catch_up(nodes or request.targets)
            survey = engine.survey(request)
            schedule = self._roster.schedule(step := engine.device.step)
            if self._roster.has_stoppers and not survey.trains:
                self._restore_best(is_asked=plateau.is_no_evaluation(self._bare, request.fetches))
            if survey.trains and engine.stop_requests:
                self._restore_best()
                raise FailedPreconditionError(
                    f"Training has been stopped at step {engine.step}, and this run would write a "
                    "variable. Check session.should_stop before each run."
                )
            while True:
                try:
                    is_quiet = survey.conditions and lookahead.quiet_runs(engine, survey)
                    due = schedule.due(0 if is_quiet else survey.advance)
                    results = self._runner.run(
                        step, due, args, request, survey, values, run_metadata
                    )
                    if engine.stop_requests:
                        self._restore_best()
                    return requests.shape_results(fetches, nodes, results)
                except EndOfData as error:
                    if error.dataset in survey.draws:
                        self._data_ended(error, survey.advance)
                        self._restore_best()
                    raise
                except StopIteration as error:
                    if error is not self._runner.exhausted and not survey.trains:
                        raise OutOfRangeError(
                            "A hook's data ended in a run that does not train."
                        ) from error
                    self._restore_best()
                    raise
                except CancelledError:
                    self._after_cancel()
                    raise
                except UnavailableError as error:
                    self._recover(error)
                    schedule = self._roster.schedule(step := engine.step)

    def loop(
        self, targets: Any, steps: int | None = None, feeds: Mapping[Any, Any] | None = None
    ) -> int:
        """As `Session.loop`, with the hooks that are due."""
        if self._engine.stop_requests:
            self._restore_best()
        done = super().loop(targets, steps, feeds)
        self._restore_best()
        return done

    def get(self, variables: Any) -> Any:
        """As `Session.get`."""
        if self._roster.has_stoppers:
            found = {requests.find_variable(self.graph, x) for x in _nest.leaves(variables)}
            self._restore_best(is_asked=not found <= self.graph._bookkeeping)
        return super().get(variables)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `Session.save`."""
        self._restore_best(is_asked=True)
        super().save(path)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Passes `metrics` to the `on_metrics` of each hook."""
        with self._engine.lock:
            self._training.is_callers_report = True
            try:
                super().report(metrics)
            finally:
                self._training.is_callers_report = False
            self._restore_best()

    def close(self) -> None:
        """Calls each hook's `end`, then frees the session."""
        self._finish(None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        is_end_of_data = isinstance(error, EndOfData) and error.is_callers
        is_clean = is_end_of_data or error is self._runner.exhausted
        self._engine.note_end(error)
        self._finish(None if is_clean or isinstance(error, PeersOutOfData) else error)
        return is_clean

    def _continue(self, loop: Loop) -> None:
        if loop is not self._checked_loop:
            self._checked_loop = loop
            self._runner.has_trained |= any(survey.trains for survey in loop.surveys)
            if _is_endless(loop) and not self._engine.stop_requests:
                self._roster.require_reports(self._bare)
        try:
            self._runner.advance(loop)
        except StopIteration as error:
            if error is not self._runner.exhausted:
                if any(survey.trains for survey in loop.surveys):
                    raise
                loop.limit = loop.done  # A loop that only evaluates ends with its data.
        except CancelledError:
            self._after_cancel()
            raise
        except UnavailableError as error:
            step = self._engine.step
            self._recover(error)
            loop.go_back(step - self._engine.step)

    def _restore_best(self, is_asked: bool = False) -> None:
        if self._roster.has_stoppers:
            with self._engine.lock:
                if not self._engine.is_closed:
                    self._roster.restore_best(self._bare, is_asked)

    def _after_cancel(self) -> None:
        """If it was SIGTERM that ended a wait, a saver acts on it when it is asked."""
        if not self._engine.is_closed:
            self._roster.schedule(self._engine.step)

    def _data_ended(self, error: EndOfData, advance: int | None) -> None:
        if self._runner.only_predicts() or error.is_training_data:
            error.is_callers = True
            self._training.ended.add(error.dataset)
            self._training.ended_at = self._engine.step

    def _resumed(self) -> None:
        super()._resumed()
        for hook in self._training.hooks:
            if isinstance(hook, OwnStopAtStep):  # The step may now be short of its last again.
                hook.after_session_creation(self._bare)

    def _recover(self, error: UnavailableError) -> None:
        """Goes back to the newest checkpoint, if any. Gives up if failures get no further."""
        while True:
            if self._engine.step > self._furthest_failure:
                self._failures, self._furthest_failure = 0, self._engine.step
            if self._failures == len(RETRY_PAUSES):
                error.add_note(f"  and {len(RETRY_PAUSES)} attempts to recover got no further")
                self._failures = 0
                raise error
            log(f"step {self._engine.step}: recovering from {error!r}")
            time.sleep(RETRY_PAUSES[self._failures])
            self._failures += 1
            try:
                return self._roster.open(self._bare)
            except UnavailableError as again:
                error = again

    def _on_metrics(self, metrics: dict[str, Any]) -> None:
        self._training.is_about_best = self._roster.has_stoppers and plateau.shows_best(self._bare)
        for hook in self._roster.hooks:  # Each gets its own dict, to keep or change.
            hook.call("on_metrics", self._bare, self._engine.step, dict(metrics))

    def _finish(self, error: BaseException | None) -> None:
        self._runner.ctrl_c.uninstall()
        with self._engine.lock:
            if self._training.is_closing:
                return
            self._training.is_closing = True
            with self._bare:
                self._roster.close(self._bare, error)


def _is_endless(loop: Loop) -> bool:
    """Whether a loop trains until it is stopped."""
    datasets = (
        data for data, (draw, _) in loop.engine.graph._readers.items() if draw in loop.draws
    )
    return loop.advance != 0 and not loop.has_limit and all(x._epochs is None for x in datasets)
