"""Makes a monitored session's runs: one with the hooks that are due, or many in native code."""

from __future__ import annotations

import dataclasses
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import pluggy

from numflow._memory import Array
from numflow.backends.interface import TIME_SLICE_SECONDS
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.training import Trained
from numflow.declarations.training_ops import TrainingOps, Update, closing_ops
from numflow.errors import UnavailableError
from numflow.graph.core import Tensor
from numflow.hooks.dispatch import lookahead
from numflow.hooks.dispatch.due_times import Hooks
from numflow.hooks.dispatch.hook_list import HookList
from numflow.hooks.dispatch.manager import CACHED_SUBSETS, Answers, Call
from numflow.hooks.dispatch.merged_run import MergedRun
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.hooks.support import interrupts
from numflow.hooks.support.bare import BareSession, state_of
from numflow.hooks.support.task_scope import Task, TaskScope
from numflow.runtime import requests
from numflow.runtime.loop import Loop
from numflow.runtime.prepared import PreparedRun
from numflow.runtime.session import Session, engine_of

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

_BEFORE = "before_session_run"
# For some due hooks: the callers before and after a run, and whether Ctrl-C waits for the hooks.
_Callers = tuple[pluggy.HookCaller, pluggy.HookCaller, bool]
_EMPTY = SessionRunResult()
_UNSEEN = "a run that some hooks had yet to see"


class _MonitoredRunContext(SessionRunContext):
    """The context of a run that a monitored session makes, which knows the run and its loop."""

    def __init__(
        self, args: SessionRunArgs, session: Session, step: int, run: PreparedRun, loop: Loop | None
    ) -> None:
        self.args, self.session, self.step, effects = args, session, step, run.effects
        self.trains, self.max_advance = effects.trains, effects.advance
        self._run, self._loop = run, loop

    @property
    def last_step(self) -> int | None:
        manager: Any = state_of(self.session).manager
        stops = (step for _, step in manager.call("stops_at"))
        return lookahead.last_step(engine_of(self.session), stops, self._run, self._loop)

    @property
    def optimizers(self) -> list[Any]:
        return list(self._run.derive(TaskScope).optimizers)

    @property
    def updates(self) -> list[Update]:
        return list(self._run.derive(TaskScope).updates)


class HookedRunner:
    """Makes the runs of one monitored session. The caller holds the engine's lock.

    Attributes:
        expected_fetches: Gives what hooks are likely to fetch; `None` if no plan may be shared.
        has_trained: Whether the session has trained.
        ctrl_c: Postpones a Ctrl-C until the hooks have seen the run during which it came.
    """

    def __init__(self, hooks: HookList, bare: BareSession) -> None:
        self._hooks, self._bare = hooks, bare
        self._engine, self._state = engine_of(bare), state_of(bare)
        self.expected_fetches: Callable[[], Iterable[Tensor]] | None = hooks.expected_fetches
        self.has_trained, self.ctrl_c = False, interrupts.Deferral()
        self._callers: dict[Hooks, _Callers] = {}
        self._last_fed: dict[Tensor, Array] = {}  # The feeds of the last training run with hooks.

    def advance(self, loop: Loop) -> None:
        """Makes some of a loop's runs: at least one, and none after a rollback or a time slice."""
        engine, due_times = self._engine, self._hooks.due_times
        rollbacks, end = engine.rollbacks, time.monotonic() + TIME_SLICE_SECONDS
        while True:
            run, step = loop.next_run(), engine.device.step
            effects, accumulating, loop.mark = run.effects, 0, (step, loop.done)
            if not (due := due_times.fixed):
                due_times.ask(step)
                if loop.is_over:
                    return
                if effects.conditions:
                    accumulating = lookahead.runs_before_update(engine, run)
                due = due_times.due(0 if accumulating else effects.advance)
            if not due:
                self._run_natively(loop, step, accumulating)
            elif loop.feeds:
                args = SessionRunArgs(None, loop.feeds, run.derive(_loop_args).targets)
                self.run(step, due, args, run, loop.feeds, None, loop)
            else:
                self.run(step, due, run.derive(_loop_args), run, loop.feeds, None, loop)
            if loop.is_over or engine.rollbacks != rollbacks or time.monotonic() >= end:
                return
            engine.catch_up()

    def _run_natively(self, loop: Loop, step: int, accumulating: int) -> None:
        """Runs from `step` until a hook may be due. The first `accumulating` runs cannot step."""
        engine, due_times, ctrl_c = self._engine, self._hooks.due_times, self.ctrl_c
        try:
            ctrl_c.thread = threading.get_ident()
            last_step, seconds = due_times.last_free_step(loop.advance), due_times.seconds_left()
            if accumulating and last_step <= step and len(loop.runs) == 1:
                loop.run_natively(seconds=seconds, runs=accumulating)
            else:
                loop.run_natively(last_step, seconds)
        except KeyboardInterrupt as error:
            if len(loop.runs) > 1:
                interrupts.mark(error, "the count of a cycle's runs")
            raise
        finally:
            ctrl_c.leave()
            if self._hooks.has_end and (now := engine.device.step) != step:
                latest = loop.runs[0].request
                for run in loop.runs[loop.position :] + loop.runs[: loop.position]:
                    if run.effects.advance != 0:
                        self._state.ran_at[latest := run.request] = now - 1
                self._note_step(loop.feeds, latest)
            if ctrl_c.is_pending:
                ctrl_c.deliver()

    def run(
        self,
        step: int,
        hooks: Hooks,
        args: SessionRunArgs,
        run: PreparedRun,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
        loop: Loop | None = None,
        takes_batch: bool = True,
    ) -> list[Any]:
        """Makes one run from `step` for the caller and `hooks`. The caller's results come first."""
        engine, request, effects = self._engine, run.request, run.effects
        device, ctrl_c, manager = engine.device, self.ctrl_c, self._hooks.manager
        is_in_flight = False  # True from the start of the run until the last hook has seen it.
        holds_hooks = False  # Whether Ctrl-C waits for the hooks too, and not only for the run.
        try:
            before, after, defers_ctrl_c = self._callers.get(hooks) or self._find_callers(hooks)
            if defers_ctrl_c:
                holds_hooks, ctrl_c.thread = True, threading.get_ident()
            can_step = effects.advance != 0
            has_other_tasks = can_step and run.derive(TaskScope).has_other_tasks
            if has_other_tasks or (can_step and request not in self._state.ran_at):
                self._state.ran_at[request] = step
            merged, fed = None, feeds
            if hooks:
                context = _MonitoredRunContext(args, self._bare, step, run, loop)
                if takes_batch:
                    call = Call(before, {"run_context": context})
                    if len(hooks) > 2 and _BEFORE not in manager.wrapped:
                        call.check = self._refuse_shared_feeds
                    answers = manager.make(call)
                else:
                    answers = self._ask_without_feeds(before, context)
                if has_other_tasks:
                    answers = self._narrowed(answers, context, run.derive(TaskScope), feeds)
                merged = MergedRun(engine, answers, run, feeds, args.options, metadata)
                fed = merged.feeds
            engine.catch_up()
            execute = loop.run_once if loop else engine.execute
            is_in_flight = True
            try:
                if self._hooks.saves_on_ctrl_c:
                    ctrl_c.thread = threading.get_ident()
                if merged:
                    results = merged.execute(execute, self.expected_fetches)
                else:
                    results = execute(run, [*fed.values()], args.options, metadata)
            finally:
                if ctrl_c.thread and not holds_hooks:
                    ctrl_c.leave()
            if effects.trains:
                self._last_fed, self.has_trained = fed, True
            if can_step and self._hooks.has_end and device.step != step:
                self._note_step(fed, request)
            if merged:
                whole = SessionRunResult(None, None, merged.options) if merged.options else _EMPTY
                arguments = {"run_context": context, "run_result": whole}
                manager.make(Call(after, arguments, merged.result_for))
            is_in_flight = False
        except StopIteration as error:
            if effects.trains or self.only_predicts():
                is_first, self._state.exhausted = self._state.exhausted is None, error
                if is_first:
                    self._apply_short_windows(request, feeds, loop)
                self._bare.request_stop()
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_in_flight and effects.trains:
                has_stepped = bool(hooks) and device.step != step
                if has_stepped or any(x.is_stateful for x in hooks):
                    interrupts.mark(error, _UNSEEN)
            if effects.trains and not isinstance(error, UnavailableError):
                engine.note_end(error)
            raise
        finally:
            if holds_hooks:
                ctrl_c.leave()
            if ctrl_c.is_pending:
                ctrl_c.deliver(_UNSEEN if is_in_flight else None)
        if engine.stops.count:
            engine.note_end()
        return results

    def only_predicts(self) -> bool:
        """Whether there is no training, so that the end of any data is the end of the job."""
        graph = self._engine.graph
        return not (self.has_trained or graph.optimizers or Trained.of(graph).draws)

    def _find_callers(self, hooks: Hooks) -> _Callers:
        if len(self._callers) == CACHED_SUBSETS:
            self._callers.clear()
        before, after = (
            self._hooks.manager.subset(x, hooks) for x in (_BEFORE, "after_session_run")
        )
        defers_ctrl_c = self._hooks.saves_on_ctrl_c and all(x.defers_ctrl_c for x in hooks)
        return self._callers.setdefault(hooks, (before, after, defers_ctrl_c))

    def _refuse_shared_feeds(self, answers: Answers) -> None:
        """Refuses two hooks' feeds for one tensor at once, as TensorFlow does."""
        feeding = [(hook, x) for hook, x in answers if getattr(x, "feeds", None)]
        if len(feeding) > 1:
            nothing = self._engine.plans.prepare(Request(self._engine.graph, ()))
            only_feeds = [(hook, SessionRunArgs(feeds=x.feeds)) for hook, x in feeding]
            MergedRun(self._engine, only_feeds, nothing, {}, None, None)

    def _ask_without_feeds(self, caller: pluggy.HookCaller, context: SessionRunContext) -> Answers:
        """Calls `before_session_run` for a run that takes no batch, so that no data can end."""
        context.takes_batch, manager = False, self._hooks.manager
        call = Call(caller, {"run_context": context})
        call.ignored = StopIteration
        return [
            (hook, dataclasses.replace(x, feeds=None) if isinstance(x, SessionRunArgs) else x)
            for hook, x in manager.make(call)
        ]

    def _narrowed(
        self, answers: Answers, context: SessionRunContext, scope: TaskScope, fed: Iterable[Tensor]
    ) -> Answers:
        """Lets hooks take out of their `answers` what belongs to other tasks than the run's."""
        own = {hook: x for hook, x in reversed(answers) if isinstance(x, SessionRunArgs)}
        given = (x.feeds for x in own.values() if isinstance(x.feeds, Mapping))
        found = (requests.find(scope.graph, key) for each in given for key in each)
        context.task = Task(scope, [*fed, *(x for x in found if isinstance(x, Tensor))])
        manager, arguments = self._hooks.manager, {"run_context": context, "run_args": context.args}
        call = Call(manager.caller("narrow_run_args", tuple(own)), arguments, own.__getitem__)
        new = dict(manager.make(call))
        return [(hook, new.get(hook, x) if x is own.get(hook) else x) for hook, x in answers]

    def _apply_short_windows(
        self, request: Request, feeds: dict[Tensor, Array], loop: Loop | None
    ) -> None:
        """Closes `Accumulate`'s windows at the end of a hook's data, as a last batch would."""
        engine = self._engine
        cycle = [x.request for x in loop.runs] if loop else [request]
        nodes = {node for each in cycle for node in Pruned(each).nodes}
        for ops in closing_ops(TrainingOps.of(engine.graph).all, nodes).values():
            fed, step = self._last_fed | feeds, engine.step
            closing = engine.plans.prepare(Request(engine.graph, (), ops, tuple(fed)))
            due = self._hooks.due_times.ask(step).due(closing.effects.advance)
            args = SessionRunArgs(None, fed or None, ops)
            self.run(step, due, args, closing, fed, None, takes_batch=False)
            if loop:
                loop.done += engine.step != step

    def _note_step(self, feeds: dict[Tensor, Array], request: Request) -> None:
        """Keeps what a hook's final firing needs. Feeds are copied: the caller may reuse them."""
        state = self._state
        state.last_feeds = {x: array.copy() for x, array in feeds.items()} if feeds else {}
        state.rewound, state.last_request = {}, request


def _loop_args(request: Request) -> SessionRunArgs:
    """The caller's arguments, as hooks see them, for one run of a loop without feeds."""
    targets = request.targets
    return SessionRunArgs(targets=targets[0] if len(targets) == 1 else targets)
