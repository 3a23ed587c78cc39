"""`MonitoredSession`, the session that calls hooks."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any

import pluggy

from numflow import _nest
from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import (
    CancelledError,
    FailedPreconditionError,
    OutOfRangeError,
    UnavailableError,
)
from numflow.graph.core import Graph, Node, Tensor, contents
from numflow.hooks.dispatch import hook_states, lookahead
from numflow.hooks.dispatch.dispatcher import HookDispatcher
from numflow.hooks.dispatch.hook_list import HookList
from numflow.hooks.run import SessionRunArgs
from numflow.runtime import options as run_options
from numflow.runtime import requests
from numflow.runtime.executable import EndOfData
from numflow.runtime.host.replicas import PeersOutOfData
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session import NO_TARGETS, Session, attach, check_settings, engine_of

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


class MonitoredSession(Session):
    """A session that calls `hooks`, and then installed plugins unless `plugins` is False.

    A hook may be given by its name. Use the session in a `with` block. The end of the training
    data leaves the block quietly; any other exception, such as the end of held-out data, goes to
    the hooks' `on_error` and on to the caller.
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
        hook_list = HookList(graph, hooks, plugins)
        index = hook_states.StateIndex(hook_list.owners)
        hook_list.begin()
        if "before_session_run" in hook_list.manager.implemented:
            TrainingOps.of(graph).keep_window_losses()
        engine = engine_of(Session(graph, device=device, threads=threads, seed=seed))
        if hook_list.has_end:  # A final firing needs the results of the last step's host ops.
            engine.host_results.start_keeping()
        engine.add_checkpoint_parts(index.checkpoint_parts())
        self._dispatcher = HookDispatcher(engine, hook_list)
        attach(self, engine, self._dispatcher)
        try:
            if "step_targets" in hook_list.manager.implemented:
                engine.before_growth = lambda: hook_list.add_step_targets(engine)
                engine.before_growth()
                engine.catch_up()
            self._set_up(self._dispatcher)
        except BaseException:
            engine.close()
            raise
        self._dispatcher.open()

    def _set_up(self, dispatcher: HookDispatcher) -> None:
        """Lets a subclass adjust or refuse the session, before the hooks start."""

    @property
    def plugin_manager(self) -> pluggy.PluginManager:
        """The manager that calls the hooks, for pluggy's tracing and call monitoring."""
        return self._dispatcher.hooks.manager

    @property
    def should_stop(self) -> bool:
        """Whether a stop was requested, training data has ended or the session is closed."""
        dispatcher = self._dispatcher
        engine = dispatcher.engine
        with engine.lock:
            if not (engine.is_closed or engine.stops.count):
                # A hook may request a stop in `next_due`.
                dispatcher.hooks.due_times.ask(engine.step)
            dispatcher.announce_stop("read")
            return bool(engine.is_closed or engine.stops.count or dispatcher.state.ended)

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
        engine = self._dispatcher.engine
        if options is not None or run_metadata is not None:
            run_options.check(options, run_metadata)
        elif feeds is None and targets is NO_TARGETS and isinstance(fetches, Node):
            requests.find(engine.graph, fetches)
            with engine.lock:  # The usual call, as in a Python loop, builds no request.
                engine.catch_up((fetches,))
                run = engine.plans.prepare_node(fetches)
                results = self._run_with_hooks(run, run.derive(_one_node_args), {}, None)
            return results[0] if isinstance(fetches, Tensor) else None
        request, nodes, values = requests.prepare(engine.graph, fetches, feeds, targets)
        args = SessionRunArgs(fetches, feeds, targets, options, run_metadata is not None)
        with engine.lock:
            engine.catch_up(nodes or request.targets)
            run = engine.plans.prepare(request)
            results = self._run_with_hooks(run, args, values, run_metadata)
        return requests.shape_results(fetches, nodes, results)

    def loop(
        self, targets: Any, steps: int | None = None, feeds: Mapping[Any, Any] | None = None
    ) -> int:
        """As `Session.loop`, with the hooks that are due."""
        if self._dispatcher.engine.stops.count:
            self._dispatcher.announce_stop()
        done = super().loop(targets, steps, feeds)
        self._dispatcher.announce_stop()
        return done

    def get(self, variables: Any) -> Any:
        """As `Session.get`."""
        if self._dispatcher.watches_stops:
            found = {requests.find_variable(self.graph, x) for x in _nest.leaves(variables)}
            is_reading = not found <= contents(self.graph).bookkeeping
            self._dispatcher.announce_stop("read" if is_reading else "stop")
        return super().get(variables)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As `Session.save`."""
        self._dispatcher.announce_stop("read")
        super().save(path)

    def report(self, metrics: Mapping[str, Any]) -> None:
        """Passes `metrics` to the `on_metrics` of each hook."""
        dispatcher = self._dispatcher
        with dispatcher.engine.lock:
            dispatcher.state.is_callers_report = True
            try:
                dispatcher.bare.report(metrics)
            finally:
                dispatcher.state.is_callers_report = False
            dispatcher.announce_stop()

    def close(self) -> None:
        """Calls each hook's `end`, then frees the session."""
        self._dispatcher.finish(None)

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        dispatcher = self._dispatcher
        is_end_of_data = isinstance(error, EndOfData) and error.is_callers
        is_clean = is_end_of_data or error is dispatcher.state.exhausted
        dispatcher.engine.note_end(error)
        dispatcher.finish(None if is_clean or isinstance(error, PeersOutOfData) else error)
        return is_clean

    def _run_with_hooks(
        self,
        run: PreparedRun,
        args: SessionRunArgs,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
    ) -> list[Any]:
        """Makes the caller's run, again after each recovery. The caller holds the engine's lock."""
        dispatcher, effects = self._dispatcher, run.effects
        engine, hooks = dispatcher.engine, dispatcher.hooks
        due_times, step = hooks.due_times, engine.device.step
        if due_times.fixed is None:
            due_times.ask(step)
        if dispatcher.watches_stops and not effects.trains:
            fetched = dispatcher.state.fetched
            fetched |= (new := {*run.request.fetches} - fetched)
            is_about_model = not new <= contents(engine.graph).bookkeeping
            dispatcher.announce_stop("fetch" if is_about_model else "stop")
        if effects.trains and engine.stops.count:
            dispatcher.announce_stop()
            raise FailedPreconditionError(
                f"Training has been stopped at step {engine.step}, and this run would write a "
                "variable. Check session.should_stop before each run."
            )
        while True:
            try:
                if (due := due_times.fixed) is None:
                    accumulating = effects.conditions and lookahead.runs_before_update(engine, run)
                    due = due_times.due(0 if accumulating else effects.advance)
                results = dispatcher.runner.run(step, due, args, run, feeds, metadata)
                if engine.stops.count:
                    dispatcher.announce_stop()
                return results
            except EndOfData as error:
                if error.dataset in effects.draws:
                    dispatcher.data_ended(error)
                    dispatcher.announce_stop()
                raise
            except StopIteration as error:
                if error is not dispatcher.state.exhausted and not effects.trains:
                    raise OutOfRangeError(
                        "A hook's data ended in a run that does not train."
                    ) from error
                dispatcher.announce_stop()
                raise
            except CancelledError:
                dispatcher.after_cancel()
                raise
            except UnavailableError as error:
                dispatcher.recover(error)
                due_times.ask(step := engine.step)


def _one_node_args(request: Request) -> SessionRunArgs:
    """The caller's arguments, as hooks see them, for `session.run(node)`."""
    return SessionRunArgs((request.fetches or request.targets)[0])
