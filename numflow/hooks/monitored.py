"""The session that calls hooks."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.lower import Request
from numflow.errors import CancelledError, FailedPreconditionError, UnavailableError
from numflow.graph.graph import Graph
from numflow.graph.node import Node
from numflow.graph.tensor import Tensor
from numflow.hooks import forecast
from numflow.hooks.bare import BareSession, Training
from numflow.hooks.logger import log
from numflow.hooks.merged import MergedRun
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


class MonitoredSession(BareSession):
    """A session that calls `hooks`, and then installed plugins unless `plugins` is False.

    A hook may be given by its name. Use the session in a `with` block. The end of the data leaves
    the block quietly; any other exception goes to the hooks' `on_error` and on to the caller.
    """

    _belongs_to_hooks = False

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
        with graph:
            self._roster.tell("begin", graph)
        engine = Session(graph, device=device, threads=threads, seed=seed)._engine
        engine.keeps_results = self._roster.has_end
        engine.parts |= self._roster.stateful()
        super().__init__(engine, Training(self._on_metrics))
        self._bare = BareSession(engine, self._training)
        # Parsed arguments, kept because a script repeats its call and a loop its run.
        self._latest: tuple[Any, ...] = None, None, None, SessionRunArgs()
        self._latest_in_loop: tuple[Request | None, SessionRunArgs] = None, SessionRunArgs()
        self._exhausted: StopIteration | None = None  # A hook's way to say that its data has ended.
        self._failures, self._furthest_failure = 0, -1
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
                    return requests.shape_results(fetches, nodes, results)
                except EndOfData as error:
                    if error.dataset in survey.draws:
                        self._data_ended(error, survey.advance)
                    raise
                except CancelledError:
                    self._after_cancel()
                    raise
                except UnavailableError as error:
                    self._recover(error)
                    schedule = self._roster.schedule(engine.step)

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
        try:
            self._advance(loop)
        except StopIteration as error:
            if error is not self._exhausted:
                raise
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
        try:
            last_step, seconds = schedule.last_free_step(loop.advance), schedule.seconds_left()
            if quiet and last_step <= step and len(loop.requests) == 1:
                loop.run_natively(seconds=seconds, runs=quiet)
            else:
                loop.run_natively(last_step, seconds)
        finally:
            if engine.step != step:
                self._note_step(loop.feeds)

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
        device = engine.device
        context = SessionRunContext(args, self._bare, device.step)
        context._survey, context._plan = survey, (self._roster.hooks, request, loop)
        try:
            run = MergedRun(hooks, context, request, feeds, metadata)
            engine.catch_up()
            step, arrays = self._roster.has_end and device.step, [*run.feeds.values()]
            execute = loop.run_once if loop else engine.run
            results = execute(run.request, arrays, run.options, run.metadata)
            if self._roster.has_end and device.step != step:
                self._note_step(run.feeds)
            run.hand_out(results)
        except StopIteration as error:
            self._exhausted = error
            self.request_stop()
            raise
        except BaseException as error:
            if survey.trains and not isinstance(error, UnavailableError):
                engine.note_end(error)
            raise
        if engine.stop_requests:
            engine.note_end()
        return results

    def _after_cancel(self) -> None:
        """If it was SIGTERM that ended a wait, a saver acts on it when it is asked."""
        if not self._engine.is_closed:
            self._roster.schedule(self._engine.step)

    def _note_step(self, feeds: dict[Tensor, Array]) -> None:
        """Keeps what a hook's last firing needs. The caller may reuse the arrays that it fed."""
        if self._roster.has_end:
            self._training.last_feeds = {x: array.copy() for x, array in feeds.items()}
            self._training.rewound = {}

    def _data_ended(self, error: EndOfData, advance: int | None) -> None:
        error.is_callers = True
        if advance != 0 or not self.graph.optimizers:  # Else it is an evaluation's data.
            self._training.ended.add(error.dataset)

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
        for hook in self._roster.hooks:  # Each gets its own dict, to keep or change.
            hook.call("on_metrics", self._bare, self._engine.step, dict(metrics))

    def _finish(self, error: BaseException | None) -> None:
        with self._engine.lock:
            if self._training.is_closing:
                return
            self._training.is_closing = True
            with self._bare:
                self._roster.close(self._bare, error)
