"""Making a monitored session's runs: one with the hooks that are due, or many in native code."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from numflow._memory import Array
from numflow.compiler.passes.lower import Pruned, Request
from numflow.errors import UnavailableError
from numflow.graph.tensor import Tensor
from numflow.hooks.dispatch import interrupts, lookahead, monitoring, task_filter
from numflow.hooks.dispatch.adapter import Registered
from numflow.hooks.dispatch.bare import BareSession
from numflow.hooks.dispatch.hook_list import Roster
from numflow.hooks.dispatch.merged import MergedRun
from numflow.hooks.feeding import FeedFn
from numflow.hooks.run import SessionRunArgs, SessionRunContext
from numflow.runtime.engine import Survey
from numflow.runtime.loop import Loop

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

_UNSEEN = "a run that some hooks had yet to see"


class Runner:
    """Makes the runs of one monitored session. The caller holds the engine's lock.

    Attributes:
        exhausted: The `StopIteration` by which a hook said that the training data has ended.
        has_trained: Whether the session has trained.
        ctrl_c: Holds a Ctrl-C back until the hooks have seen the run that it came in.
    """

    def __init__(self, roster: Roster, bare: BareSession) -> None:
        self._roster, self._bare = roster, bare
        self._engine, self._training = bare._engine, monitoring.of(bare)
        self.exhausted: StopIteration | None = None
        self.has_trained, self.ctrl_c = False, interrupts.Deferral()
        self._last_fed: dict[Tensor, Array] = {}  # The feeds of the last training run with hooks.
        # Kept because a loop repeats its run, and hashing a request is not free.
        self._latest_in_loop: tuple[Request | None, SessionRunArgs] = None, SessionRunArgs()
        self._only_task: Survey | None = None  # Of a run that is known to leave no task out.

    def advance(self, loop: Loop) -> None:
        """One run with the hooks that are due, or native runs until some hook is."""
        engine, request = self._engine, loop.requests[loop.position]
        step, survey = engine.device.step, loop.surveys[loop.position]
        schedule = self._roster.schedule(step)
        if loop.is_over:
            return
        quiet = lookahead.quiet_runs(engine, survey) if survey.conditions else 0
        if due := schedule.due(0 if quiet else survey.advance):
            if request is not self._latest_in_loop[0]:
                targets = request.targets[0] if len(request.targets) == 1 else request.targets
                self._latest_in_loop = request, SessionRunArgs(None, loop.feeds or None, targets)
            self.run(step, due, self._latest_in_loop[1], request, survey, loop.feeds, None, loop)
            return
        ctrl_c = self.ctrl_c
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
            if engine.step != step and self._roster.has_end:
                self._note_step(loop.feeds, _last_to_advance(loop))
                self._training.ran_at.update(
                    (request, engine.step - 1)
                    for request, survey in zip(loop.requests, loop.surveys, strict=True)
                    if survey.advance != 0
                )
            if ctrl_c.is_pending:
                ctrl_c.deliver()

    def run(
        self,
        step: int,
        hooks: list[Registered],
        args: SessionRunArgs,
        request: Request,
        survey: Survey,
        feeds: dict[Tensor, Array],
        metadata: RunMetadata | None,
        loop: Loop | None = None,
    ) -> list[Any]:
        """One run from `step` for the caller and `hooks`. The caller's results come first."""
        engine = self._engine
        device, ctrl_c = engine.device, self.ctrl_c
        is_in_flight = False  # From the start of the run until the last hook has seen it.
        holds_hooks = False  # Whether Ctrl-C waits for the hooks too, and not only for the run.
        context = SessionRunContext(args, self._bare, step)
        context._survey, context._plan = survey, (self._roster.hooks, request, loop)
        try:
            if self._roster.has_savers and all(x.defers_ctrl_c for x in hooks):
                holds_hooks, ctrl_c.thread = True, threading.get_ident()
            if survey is not self._only_task and survey.advance != 0:
                self._training.ran_at[request] = step
                updates = self._training.updates(request)
                if not (updates.other_losses or updates.other_inputs):
                    self._only_task = survey
                elif hooks:
                    hooks = task_filter.own_fetches(hooks, context, updates, feeds)
            run = MergedRun(hooks, context, request, feeds, metadata)
            engine.catch_up()
            arrays = [*run.feeds.values()]
            execute = loop.run_once if loop else engine.run
            is_in_flight = True
            try:
                if self._roster.has_savers:
                    ctrl_c.thread = threading.get_ident()
                results = execute(run.request, arrays, run.options, run.metadata)
            finally:
                if ctrl_c.thread and not holds_hooks:
                    ctrl_c.leave()
            if survey.trains:
                self._last_fed, self.has_trained = run.feeds, True
            if self._roster.has_end and survey.advance != 0 and device.step != step:
                self._note_step(run.feeds, request)
            run.hand_out(results)
            is_in_flight = False
        except StopIteration as error:
            if survey.trains or self.only_predicts():
                is_first, self.exhausted = self.exhausted is None, error
                if is_first:
                    self._apply_short_windows(request, feeds, loop)
                self._bare.request_stop()
            raise
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) and is_in_flight and survey.trains:
                has_stepped = bool(hooks) and device.step != step
                if has_stepped or any(x.is_stateful for x in hooks):
                    interrupts.mark(error, _UNSEEN)
            if survey.trains and not isinstance(error, UnavailableError):
                engine.note_end(error)
            raise
        finally:
            if holds_hooks:
                ctrl_c.leave()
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
            self.run(step, due, args, ending, survey, fed, None)
            if loop:
                loop.done += engine.step != step

    def _note_step(self, feeds: dict[Tensor, Array], request: Request) -> None:
        """Keeps what a hook's last firing needs. The caller may reuse the arrays that it fed."""
        state = self._training
        state.last_feeds = {x: array.copy() for x, array in feeds.items()} if feeds else {}
        state.rewound, state.last_request = {}, request

    def only_predicts(self) -> bool:
        """Whether there is no training, so that the end of any data is the end of the job."""
        graph = self._engine.graph
        return not (self.has_trained or graph.optimizers or graph._trained_draws)


def _last_to_advance(loop: Loop) -> Request:
    """The latest run of a loop's cycle that can have advanced the step."""
    places = range(loop.position - 1, loop.position - 1 - len(loop.requests), -1)
    return next(
        (loop.requests[i] for i in places if loop.surveys[i].advance != 0), loop.requests[0]
    )
