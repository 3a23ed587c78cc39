"""The session that calls hooks."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from numflow import _nest
from numflow._memory import Array
from numflow.compiler.lower import Pruned, Request
from numflow.errors import (
    CancelledError,
    FailedPreconditionError,
    OutOfRangeError,
    UnavailableError,
)
from numflow.graph.graph import Graph
from numflow.graph.node import Node
from numflow.graph.tensor import Tensor
from numflow.hooks import forecast, interrupts, plateau, states, tasks
from numflow.hooks.bare import BareSession
from numflow.hooks.feeding import FeedFn
from numflow.hooks.logger import log
from numflow.hooks.merged import MergedRun
from numflow.hooks.monitoring import Monitoring
from numflow.hooks.registered import Registered
from numflow.hooks.roster import Roster
from numflow.hooks.run import SessionRunArgs, SessionRunContext
from numflow.runtime import options as run_options
from numflow.runtime import requests
from numflow.runtime.engine import Survey
from numflow.runtime.executable import EndOfData
from numflow.runtime.loop import Loop
from numflow.runtime.replicas import PeersOutOfData
from numflow.runtime.session import Session, check_settings

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions

RETRY_PAUSES = 0.0, 0.05, 0.2, 0.5, 2.0  # In seconds, for failures with no progress between them.
_UNSEEN = "a run that some hooks had yet to see"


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
        # Parsed arguments, kept because a script repeats its call and a loop its run.
        self._latest: tuple[Any, ...] = None, None, None, SessionRunArgs()
        self._latest_in_loop: tuple[Request | None, SessionRunArgs] = None, SessionRunArgs()
        self._exhausted: StopIteration | None = None  # A hook's way to say that its data has ended.
        self._failures, self._furthest_failure = 0, -1
        self._last_fed: dict[Tensor, Array] = {}  # The feeds of the last training run with hooks.
        self._has_trained = False
        self._checked_loop: Loop | None = None
        self._ctrl_c = interrupts.Deferral()
        if self._roster.has_savers:
            self._ctrl_c.install()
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
            schedule = self._roster.schedule(engine.step)
            if engine.stop_requests:
                self._restore_best()
            if survey.trains and engine.stop_requests:
                raise FailedPreconditionError(
                    f"Training has been stopped at step {engine.step}, and this run would write a "
                    "variable. Check session.should_stop before each run."
                )
            while True:
                try:
                    is_quiet = survey.conditions and forecast.quiet_runs(engine, survey)
                    due = schedule.due(0 if is_quiet else survey.advance)
                    results = self._run_with(due, args, request, survey, values, run_metadata)
                    if engine.stop_requests:
                        self._restore_best()
                    return requests.shape_results(fetches, nodes, results)
                except EndOfData as error:
                    if error.dataset in survey.draws:
                        self._data_ended(error, survey.advance)
                        self._restore_best()
                    raise
                except StopIteration as error:
                    if error is not self._exhausted and not survey.trains:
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
                    schedule = self._roster.schedule(engine.step)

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
        is_clean = is_end_of_data or error is self._exhausted
        self._engine.note_end(error)
        self._finish(None if is_clean or isinstance(error, PeersOutOfData) else error)
        return is_clean

    def _continue(self, loop: Loop) -> None:
        if loop is not self._checked_loop:
            self._checked_loop = loop
            self._has_trained |= any(survey.trains for survey in loop.surveys)
            if _is_endless(loop) and not self._engine.stop_requests:
                self._roster.require_reports(self._bare)
        try:
            self._advance(loop)
        except StopIteration as error:
            if error is not self._exhausted:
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

    def _advance(self, loop: Loop) -> None:
        """One run with the hooks that are due, or native runs until some hook is."""
        engine, request = self._engine, loop.requests[loop.position]
        step, survey = engine.device.step, loop.surveys[loop.position]
        schedule = self._roster.schedule(step)
        if loop.is_over:
            return
        quiet = forecast.quiet_runs(engine, survey) if survey.conditions else 0
        if due := schedule.due(0 if quiet else survey.advance):
            if request is not self._latest_in_loop[0]:
                targets = request.targets[0] if len(request.targets) == 1 else request.targets
                self._latest_in_loop = request, SessionRunArgs(None, loop.feeds or None, targets)
            self._run_with(due, self._latest_in_loop[1], request, survey, loop.feeds, None, loop)
            return
        ctrl_c = self._ctrl_c
        try:
            ctrl_c.thread = threading.get_ident()
            last_step, seconds = schedule.last_free_step(loop.advance), schedule.seconds_left()
            if quiet and last_step <= step and len(loop.requests) == 1:
                loop.run_natively(seconds=seconds, runs=quiet)
            else:
                loop.run_natively(last_step, seconds)
        except KeyboardInterrupt as error:
            if len(loop.requests) > 1:
                interrupts.mark(error, "the count of a cycle's runs")
            raise
        finally:
            ctrl_c.leave()
            if engine.step != step:
                self._note_step(loop.feeds, _last_to_advance(loop))
            if ctrl_c.is_pending:
                ctrl_c.deliver()

    def _run_with(
        self,
        hooks: list[Registered],
        args: SessionRunArgs,
        request: Request,
        survey: Survey,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
        loop: Loop | None = None,
    ) -> list[Any]:
        """One run that serves the caller and `hooks`. The caller's results come first."""
        engine = self._engine
        device, ctrl_c = engine.device, self._ctrl_c
        is_in_flight = False  # From the start of the run until the last hook has seen it.
        context = SessionRunContext(args, self._bare, device.step)
        context._survey, context._plan = survey, (self._roster.hooks, request, loop)
        try:
            if hooks and survey.advance != 0:
                hooks = tasks.own_fetches(hooks, context, self._training.updates(request), feeds)
            run = MergedRun(hooks, context, request, feeds, metadata)
            engine.catch_up()
            step, arrays = self._roster.has_end and device.step, [*run.feeds.values()]
            execute = loop.run_once if loop else engine.run
            is_in_flight, ctrl_c.thread = True, threading.get_ident()
            try:
                results = execute(run.request, arrays, run.options, run.metadata)
            finally:
                ctrl_c.leave()
            if survey.trains:
                self._last_fed, self._has_trained = run.feeds, True
            if self._roster.has_end and device.step != step:
                self._note_step(run.feeds, request)
            run.hand_out(results)
            is_in_flight = False
        except StopIteration as error:
            if survey.trains or self._only_predicts():
                is_first, self._exhausted = self._exhausted is None, error
                if is_first:
                    self._apply_short_windows(request, feeds, loop)
                self.request_stop()
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_in_flight and survey.trains:
                has_stepped = bool(hooks) and device.step != context.step
                if has_stepped or any(x.is_stateful for x in hooks):
                    interrupts.mark(error, _UNSEEN)
            if survey.trains and not isinstance(error, UnavailableError):
                engine.note_end(error)
            raise
        finally:
            if ctrl_c.is_pending:
                ctrl_c.deliver(_UNSEEN if is_in_flight else None)
        if engine.stop_requests:
            engine.note_end()
        return results

    def _apply_short_windows(
        self, request: Request, feeds: dict[Tensor, Array], loop: Loop | None
    ) -> None:
        """Ends `Accumulate`'s windows at the end of a hook's data, as a last batch would."""
        engine = self._engine
        nodes = {x for each in (loop.requests if loop else [request]) for x in Pruned(each).nodes}
        for optimizer in engine.graph.optimizers:
            if not (ops := tuple(optimizer._end_of_data(nodes))):
                continue
            fed, step = self._last_fed | feeds, engine.step
            ending = Request(engine.graph, (), ops, tuple(fed))
            survey, args = engine.survey(ending), SessionRunArgs(None, fed or None, ops)
            due = self._roster.schedule(step).due(survey.advance)
            due = [x.without_feeds() for x in due if not isinstance(x.hook, FeedFn)]
            self._run_with(due, args, ending, survey, fed, None)
            if loop:
                loop.done += engine.step != step

    def _restore_best(self, is_asked: bool = False) -> None:
        if self._roster.has_stoppers:
            with self._engine.lock:
                if not self._engine.is_closed:
                    self._roster.restore_best(self._bare, is_asked)

    def _after_cancel(self) -> None:
        """If it was SIGTERM that ended a wait, a saver acts on it when it is asked."""
        if not self._engine.is_closed:
            self._roster.schedule(self._engine.step)

    def _note_step(self, feeds: dict[Tensor, Array], request: Request) -> None:
        """Keeps what a hook's last firing needs. The caller may reuse the arrays that it fed."""
        if self._roster.has_end:
            self._training.last_feeds = {x: array.copy() for x, array in feeds.items()}
            self._training.rewound, self._training.last_request = {}, request

    def _only_predicts(self) -> bool:
        """Whether there is no training, so that the end of any data is the end of the job."""
        return not (self._has_trained or self.graph.optimizers or self.graph._trained_draws)

    def _data_ended(self, error: EndOfData, advance: int | None) -> None:
        if self._only_predicts() or error.is_training_data:
            error.is_callers = True
            self._training.ended.add(error.dataset)
            self._training.ended_at = self._engine.step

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
        self._ctrl_c.uninstall()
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


def _last_to_advance(loop: Loop) -> Request:
    """The latest run of a loop's cycle that can have advanced the step."""
    places = range(loop.position - 1, loop.position - 1 - len(loop.requests), -1)
    return next(
        (loop.requests[i] for i in places if loop.surveys[i].advance != 0), loop.requests[0]
    )
