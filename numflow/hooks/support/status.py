"""What a hook can learn about its graph and session, and ask of the session, beyond its methods."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import pluggy

from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.resources import Resources
from numflow.declarations.training import Trained
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import CancelledError, InvalidArgumentError
from numflow.graph.core import Graph, Tensor, Variable
from numflow.graph.walk import ancestors
from numflow.hooks.support import bare, interrupts, sigterm, task_scope
from numflow.hooks.support.task_scope import Task
from numflow.ops.stateful.running_averages import RunningAverage
from numflow.ops.stateful.state import ASSIGN_ADD
from numflow.runtime import requests
from numflow.runtime.checkpoints import divergence, snapshots, transfer
from numflow.runtime.checkpoints.job import identity_of
from numflow.runtime.checkpoints.snapshots import Snapshot
from numflow.runtime.host.replicas import Replica, Tally
from numflow.runtime.session import Session, delegate_of, engine_of


class GraphStatus:
    """A live view of what `graph` trains, for hooks."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property
    def losses(self) -> dict[str, Tensor]:
        """The losses that the optimizers apply, by tag: `loss`, or `loss/0`, `loss/1` and so on."""
        return task_scope.losses(self._graph)

    @property
    def trained_by(self) -> dict[Variable, set[Any]]:
        """The optimizers whose runs update each of the model's weights and statistics."""
        found: dict[Variable, set[Any]] = {}
        for training in TrainingOps.of(self._graph).all:
            added = (x.inputs[0] for x in ancestors([training.op]) if x.op is ASSIGN_ADD)
            statistics = (x for x in added if isinstance(x, RunningAverage))
            for variable in *(w for _, w in training.gradients), *statistics:
                found.setdefault(variable, set()).add(training.optimizer)
        return found

    @property
    def has_workers(self) -> bool:
        """Whether several workers give the gradients, through `SyncReplicas` or on Ray."""
        resources = Resources.of(self._graph).by_path.values()
        return any(isinstance(x, Replica | Tally) for x in resources)

    def is_statistic(self, variable: Variable) -> bool:
        """Whether `variable` is a running statistic, such as the mean that `BatchNorm` keeps."""
        return isinstance(variable, RunningAverage)

    def applied_loss(self, loss: Tensor) -> Tensor:
        """`loss`, or its mean over `Accumulate`'s window if all training ops minimise it."""
        updates = TrainingOps.of(self._graph).all
        is_the_loss = updates and all(x.loss is loss for x in updates)
        return self.losses.get("loss", loss) if is_the_loss else loss

    def training_depends_on(self, tensors: Any) -> bool:
        """Whether what training writes depends on any of `tensors`, which may be nested."""
        return not Trained.of(self._graph).nodes.isdisjoint(requests.find_all(self._graph, tensors))


class SessionStatus:
    """A live view of the monitored session behind `session`, for hooks.

    For a session without hooks it describes one that has none, so a test may call a hook by hand.
    """

    def __init__(self, session: Session) -> None:
        self._session, self._state = session, bare.state_of(session)

    @property
    def hooks(self) -> list[Any]:
        """The session's hooks: those listed, then the installed plugins that take part."""
        return list(self._state.hooks)

    @property
    def plugin_manager(self) -> pluggy.PluginManager | None:
        """The manager that calls the hooks, for pluggy's tracing and call monitoring."""
        return self._state.manager

    @property
    def step(self) -> int:
        """The global step."""
        return engine_of(self._session).step

    @property
    def jumps(self) -> list[int]:
        """Each step to which a restore, or setting the global step, has moved the session."""
        return list(identity_of(engine_of(self._session)).jumps)

    @property
    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """The reentrant lock that keeps other threads out of the session. Hooks' calls hold it."""
        return engine_of(self._session).lock

    @property
    def weights(self) -> list[Variable]:
        """All that an evaluation may measure: the model's variables and hooks' `extra_weights`."""
        extra = (v for hook in self._state.hooks for v in getattr(hook, "extra_weights", ()))
        return [*self._session.graph.model_variables, *extra]

    @property
    def declared_metrics(self) -> set[str]:
        """The names of the metrics that the session's hooks have declared that they report."""
        return {x for hook in self._state.hooks for x in getattr(hook, "declared_metrics", ())}

    @property
    def gradient_counts(self) -> tuple[int, ...]:
        """How many workers' gradients were accepted and dropped, and dropped of this worker's."""
        resources = engine_of(self._session).resources.values()
        tallies = [x.counts() for x in resources if isinstance(x, Tally)]
        return tuple(map(sum, zip((0, 0, 0), *tallies, strict=True)))

    @property
    def last_feeds(self) -> dict[Tensor, Array] | None:
        """The feeds of the last step, or `None` unless `has_stepped`."""
        return None if (feeds := self._state.last_feeds) is None else dict(feeds)

    @property
    def last_task(self) -> Task | None:
        """The task of the last step, or `None` unless `has_stepped`."""
        request, feeds = self._state.last_request, self._state.last_feeds
        if request is None or feeds is None:
            return None
        return task_scope.task_of(self._session, request, feeds)

    @property
    def is_closed(self) -> bool:
        """Whether the session has been closed."""
        return engine_of(self._session).is_closed

    @property
    def has_stepped(self) -> bool:
        """Whether the session has made a step since it opened or was last restored."""
        return self._state.last_feeds is not None

    @property
    def has_stopped(self) -> bool:
        """Whether a stop was requested, or the training data ran out at the present step."""
        return bare.has_stopped(self._session)

    @property
    def is_closing(self) -> bool:
        """Whether `after_last_step`, `end` or `on_error` is being called.

        An unbroken run has no such call at this step, so keep its effects out of `state_dict`.
        """
        return self._state.is_closing

    @property
    def is_callers_report(self) -> bool:
        """Whether the report under way comes from the user's program, and not from a hook."""
        return self._state.is_callers_report

    @property
    def is_about_best(self) -> bool:
        """Whether the report under way is about weights that a hook has put in place of the last.

        Such a hook sets it, in an `on_metrics` that is marked `tryfirst`.
        """
        return self._state.is_about_best

    @is_about_best.setter
    def is_about_best(self, value: bool) -> None:
        self._state.is_about_best = value

    def tasks_since(self, step: int) -> list[Task]:
        """In a graph with several tasks, those that have begun a step at `step` or later."""
        runs = (run for run, began in self._state.ran_at.items() if began >= step)
        return [task_scope.task_of(self._session, run, run.feeds) for run in runs]

    def feeds_used(self, fetches: Any, feeds: Iterable[Any], *, targets: Any = ()) -> set[Tensor]:
        """Those of the tensors `feeds` that such a run would use. Nothing is run."""
        engine = engine_of(self._session)
        _, tensors, others = requests.find_parts(engine.graph, fetches, targets)
        fed = tuple(dict.fromkeys(requests.find_tensor(engine.graph, x) for x in feeds))
        with engine.lock:
            engine.catch_up()
            effects = engine.plans.prepare(Request(engine.graph, tensors, others, fed)).effects
        return {x for x in fed if x in effects.fed}

    def fetch_on_last_batch(self, fetches: Any) -> Any:
        """Computes `fetches` on the batch and the feeds of the last step, and writes nothing."""
        return bare.fetch_on_last_batch(self._session, fetches)

    def announce_last_step(self) -> None:
        """Calls each hook's `after_last_step`. Call it before you replace the last weights."""
        state, was_closing = self._state, self._state.is_closing
        state.is_closing = True
        try:
            state.call_hooks("after_last_step")
        finally:
            state.is_closing = was_closing

    def complete_calls(self) -> None:
        """Lets the later hooks hear of the current run and report now, as `session.save` does."""
        self._state.complete_calls()

    def call_on_close(self, function: Callable[[], object]) -> None:
        """Has `function` called after the last `end` or `on_error`, however the session closes."""
        self._state.clean_up.callback(function)

    def snapshot_now(self) -> Snapshot:
        """As `session.snapshot`, but without `complete_calls`: later hooks are as they were."""
        engine = engine_of(self._session)
        with engine.lock:
            return snapshots.from_state(engine.graph, *transfer.gather(engine))

    def resume(self, snapshot: Snapshot) -> None:
        """Goes on with the job whose checkpoint `Snapshot.read` has read.

        Unlike `session.restore`, it refuses a checkpoint of another model, data or seed, lets an
        added optimizer start afresh, and also restores what is built before the next step.
        """
        if getattr(snapshot, "path", None) is None:
            raise InvalidArgumentError(
                "resume takes what Snapshot.read returned. To roll back, use session.restore."
            )
        engine = engine_of(self._session)
        with engine.lock:
            engine.catch_up()
            transfer.restore(engine, *snapshots.as_file(engine.graph, snapshot), same_job=True)
            delegate_of(self._session).after_restore(is_whole=True)

    def require_same_job(self, snapshot: Snapshot) -> None:
        """Raises `FailedPreconditionError` if `snapshot` is of another model, data or seed."""
        engine = engine_of(self._session)
        with engine.lock:
            transfer.require_same_job(engine, *snapshots.as_file(engine.graph, snapshot))

    def require_finite(self, snapshot: Snapshot, action: str) -> None:
        """Raises `NonFiniteError`, "Will not `action`", if training has diverged in `snapshot`."""
        engine = engine_of(self._session)
        with engine.lock:
            divergence.require_finite(engine, None, action, snapshot["arrays"])

    def cut_off_by(self, interrupt: BaseException) -> str | None:
        """What a Ctrl-C cut off, as a phrase, or `None` if the state is whole and can be saved."""
        return interrupts.cut_off(interrupt)

    def catch_sigterm(self) -> None:
        """Until the session closes, SIGTERM only cancels its waits and sets `has_sigterm`.

        Check that in `next_due` and `end`, and then call `exit_on_sigterm`.
        """
        engine = engine_of(self._session)
        sigterm.watch(engine, lambda: engine.stops.cancel_waits(CancelledError("SIGTERM came.")))
        self.call_on_close(lambda: sigterm.unwatch(engine))

    @property
    def has_sigterm(self) -> bool:
        """Whether a SIGTERM has been caught."""
        return sigterm.has_arrived

    def exit_on_sigterm(self) -> NoReturn:
        """Ends the process with the status of a SIGTERM, after the hooks' `on_error`."""
        sigterm.leave(engine_of(self._session))
