"""The session that calls hooks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any

from numflow import discovery
from numflow._memory import Array
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.graph.node import explain
from numflow.graph.tensor import Tensor
from numflow.hooks.registered import Registered
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.schedule import Schedule
from numflow.runtime import requests
from numflow.runtime.executable import EndOfData
from numflow.runtime.loop import Loop
from numflow.runtime.session import Session, check_settings


class MonitoredSession(Session):
    """A session that calls `hooks`, and then installed plugins unless `plugins` is False.

    Use it in a `with` block. The end of the data leaves the block quietly; any other exception
    goes to the hooks' `on_error` and on to the caller.
    """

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
        if isinstance(hooks, str) or not isinstance(hooks, Iterable):
            raise InvalidArgumentError(f"hooks must be a list of hooks, not {hooks!r}.")
        self._hooks = [Registered(hook) for hook in hooks]
        for name, plugin in (discovery.installed_plugins() if plugins else {}).items():
            self._hooks.append(Registered(plugin() if isinstance(plugin, type) else plugin, name))
        self._has_end = any(hook.has_end for hook in self._hooks)
        with graph:
            self._tell("begin", graph=graph)
        self._bare = Session(graph, device=device, threads=threads, seed=seed)
        self._bare._belongs_to_hooks = True
        self._engine = self._bare._engine
        self._engine.listener = self._on_metrics
        self._is_finished = False
        try:
            self._tell("after_session_creation", session=self._bare)
        except BaseException as error:
            self._finish(error)
            raise

    @property
    def should_stop(self) -> bool:
        """Whether a stop was requested, training data has ended or the session is closed."""
        engine = self._engine
        with engine.lock:
            if not (engine.is_closed or engine.stop_requests):
                Schedule(self._hooks, engine.step)  # Asking may make a hook request the stop.
            return bool(engine.is_closed or engine.stop_requests or engine.ended)

    def run(
        self, fetches: Any = None, feeds: Mapping[Any, Any] | None = None, *, targets: Any = ()
    ) -> Any:
        """As `Session.run`, with the hooks that are due. After a stop, a run may not train."""
        engine = self._engine
        request, nodes, values = requests.prepare(engine.graph, fetches, feeds, targets)
        with engine.lock:
            engine.catch_up(nodes or request.targets)
            survey, schedule = engine.survey(request), Schedule(self._hooks, engine.step)
            if survey.trains and engine.stop_requests:
                raise FailedPreconditionError(
                    f"Training has been stopped at step {engine.step}, and this run would write a "
                    "variable. Check session.should_stop before each run."
                )
            args = SessionRunArgs(fetches, feeds, targets)
            try:
                return self._run_with(schedule.due(survey.advance), args, values, survey.advance)
            except EndOfData as error:
                if error.dataset in survey.draws:
                    self._data_ended(error, survey.advance)
                raise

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
        self._finish(None if is_end_of_data else error)
        return is_end_of_data

    def _continue(self, loop: Loop) -> None:
        engine, request = self._engine, loop.requests[loop.position]
        step, advance = engine.step, engine.survey(request).advance
        schedule = Schedule(self._hooks, step)
        if loop.is_over:
            return
        if due := schedule.due(advance):
            targets = request.targets[0] if len(request.targets) == 1 else request.targets
            args = SessionRunArgs(None, loop.feeds or None, targets)
            self._run_with(due, args, loop.feeds, advance, loop)
            return
        try:
            loop.run_natively(schedule.last_free_step(loop.advance), schedule.seconds_left())
        finally:
            if engine.step != step:
                self._note_step(loop.feeds)

    def _note_step(self, feeds: dict[Tensor, Array]) -> None:
        """Keeps what a hook's last firing needs. The caller may reuse the arrays that it fed."""
        if self._has_end:
            self._engine.last_feeds = {x: array.copy() for x, array in feeds.items()}
            self._engine.rewound = {}

    def _data_ended(self, error: EndOfData, advance: int | None) -> None:
        error.is_callers = True
        if advance != 0 or not self.graph.optimizers:  # Else it is an evaluation's data.
            self._engine.ended.add(error.dataset)

    def _run_with(
        self,
        hooks: list[Registered],
        args: SessionRunArgs,
        own_feeds: dict[Tensor, Array],
        advance: int | None,
        loop: Loop | None = None,
    ) -> Any:
        """One run that serves the caller and `hooks`. Returns the caller's fetches."""
        engine = self._engine
        context = SessionRunContext(args, self._bare, engine.step)
        context._can_advance = advance != 0
        asked = [self._ask(hook, context) for hook in hooks]
        feeds = self._merge_feeds(own_feeds, zip(hooks, asked, strict=True))
        parties, step = [args, *asked], engine.step
        own, *values = self._bare.run(
            [party.fetches for party in parties],
            feeds,
            targets=[party.targets for party in parties],
        )
        if engine.step != step:
            self._note_step(feeds)
        if loop:
            loop.count(1, engine.step != step)
        for hook, value in zip(hooks, values, strict=True):
            hook.call("after_session_run", run_context=context, run_result=SessionRunResult(value))
        return own

    def _ask(self, hook: Registered, context: SessionRunContext) -> SessionRunArgs:
        args = hook.call("before_session_run", run_context=context)
        if args is not None and not isinstance(args, SessionRunArgs):
            raise InvalidArgumentError(
                f"before_session_run of the hook {hook.name} gave {args!r}, not SessionRunArgs."
            )
        return args or SessionRunArgs()

    def _merge_feeds(
        self, own: dict[Tensor, Array], asked: Iterable[tuple[Registered, SessionRunArgs]]
    ) -> dict[Tensor, Array]:
        feeds, feeders = dict(own), dict.fromkeys(own, "the caller")
        for hook, args in asked:
            for x, array in requests.values_for(self.graph, args.feeds).items():
                if x in feeds:
                    complaint = f"is fed by both {feeders[x]} and the hook {hook.name}"
                    raise InvalidArgumentError(explain(x, complaint))
                feeds[x], feeders[x] = array, f"the hook {hook.name}"
        return feeds

    def _tell(self, spec: str, **arguments: Any) -> None:
        for hook in self._hooks:
            hook.call(spec, **arguments)

    def _on_metrics(self, metrics: dict[str, Any]) -> None:
        self._tell("on_metrics", session=self._bare, step=self._engine.step, metrics=metrics)

    def _finish(self, error: BaseException | None) -> None:
        """Every hook is closed. The first error wins, and carries the later ones as notes."""
        with self._engine.lock, self._bare:
            if self._is_finished or self._engine.is_closed:
                return
            self._is_finished, first = True, error
            for hook in self._hooks:
                try:
                    if error is None:
                        hook.call("end", session=self._bare)
                    else:
                        hook.call("on_error", session=self._bare, error=error)
                except Exception as failure:
                    if first is None:
                        first = failure
                    elif failure is not first:
                        first.add_note(f"  and on closing, the hook {hook.name} raised {failure!r}")
            if first is not None and first is not error:
                raise first
