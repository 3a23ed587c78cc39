"""The hookspecs: when each method of a hook runs, and what its result means.

Hooks are called in the order listed, then installed plugins by name, unless `hookimpl` marks say
otherwise. An implementation may leave out arguments. An exception in a hook's method reaches the
caller with a note that names the hook.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import pluggy

from numflow.graph.core import Graph, Variable
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.runtime.session import Session

PROJECT = "numflow"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


class Hook:
    """The hookspecs, and a base class whose methods need no `nf.hookimpl` marker.

    A hook that has both `state_dict()` and `load_state_dict(state)` is part of checkpoints. Its
    state is made of JSON's types and NumPy arrays.

    Attributes:
        reports_metrics: Set it if the hook calls `session.report`. It then ends before the other
            hooks, so that they hear its last report.
        declared_metrics: The names of metrics that the hook is known to report.
        declares_all_metrics: Set it if the hook reports no others, so that a `monitor` that nothing
            reports can be refused early. Subclasses do not inherit it, since they may report more.
        reports_held_out: Set it if `declared_metrics` are measured on held-out data.
        extra_weights: The hook's variables that belong with the model's weights, such as their
            averages. Hooks that keep the best weights keep these too.
        due_depends_on: The name of an attribute, if a step or `None` from `next_due` holds until
            that attribute is set, the step is reached or the session goes back. The session then
            keeps the answer, and does not ask at every pause.
        state_key: The attributes that say what the hook watches. A stored state goes only to a hook
            of the same class that agrees in these.
        saves_on_ctrl_c: Set it if `on_error` saves after a `KeyboardInterrupt`. The session then
            postpones a Ctrl-C, for up to half a second, until the step is complete.
        defers_ctrl_c: Set it if the hook's methods return soon, so that such a Ctrl-C waits for
            them too.
    """

    reports_metrics: bool = False
    declared_metrics: Sequence[str] = ()
    declares_all_metrics: bool = False
    reports_held_out: bool = False
    extra_weights: Sequence[Variable] = ()
    due_depends_on: str | None = None
    state_key: tuple[str, ...] = ("monitor", "mode")
    saves_on_ctrl_c: bool = False
    defers_ctrl_c: bool = False

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls.declares_all_metrics = vars(cls).get("declares_all_metrics", False)

    @_hookspec(firstresult=True)
    def numflow_hooks(self) -> dict[str, Callable[..., Any]] | None:
        """Returns an installed plugin's hook factories, by the names that users ask for."""
        return None

    @_hookspec
    def begin(self, graph: Graph) -> None:
        """Called once, inside `with graph:`, before the session opens: add ops, reset state.

        Variables that are made here, or in `step_targets`, belong to the hook. They are not
        trained, and a checkpoint gives their values only to that hook.
        """

    @_hookspec
    def step_targets(self, optimizer: Any) -> Any:
        """Returns ops, nested or alone, that join each update of `optimizer` in the native loop.

        It is called after `begin` for each optimizer, and again whenever one of them gets another
        training op. The ops read variables as they were before the update;
        `optimizer.updated(variable)` is the value after it.
        """
        return None

    @_hookspec
    def after_session_creation(self, session: Session) -> None:
        """Called when the variables have their values. `session` is bare: it calls no hooks.

        It is called again after each recovery from an `UnavailableError`.
        """

    @_hookspec
    def after_restore(self, session: Session, step: int) -> None:
        """Called after any restore or rollback, once the variables and hooks' states are loaded.

        If the session resumes as it opens, this comes after `after_session_creation`.
        """

    @_hookspec
    def before_loop(self, session: Session, is_endless: bool) -> None:
        """Called before a loop's first run. An endless one trains until something stops it."""

    @_hookspec
    def stops_at(self) -> int | None:
        """Returns the step at which the hook will stop training, for `run_context.last_step`."""
        return None

    @_hookspec
    def next_due(self, step: int) -> int | float | None:
        """Returns when the hook next needs to see a run, given the global step now.

        An int is a step: the hook sees the run that brings the global step to or past it. A float
        is a deadline on the clock of `time.monotonic`: the hook sees the first run that starts
        after it. `None` is never. Until some hook is due, a loop stays in native code. This method
        is called often.

        A hook without this method, but with `before_session_run` or `after_session_run`, sees every
        run.
        """
        return None

    @_hookspec
    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Called before a run for which the hook is due. The result is merged into that run."""
        return None

    @_hookspec
    def narrow_run_args(
        self, run_context: SessionRunContext, run_args: SessionRunArgs
    ) -> SessionRunArgs | None:
        """Returns what to use in place of the hook's own `run_args`, or `None` to keep them.

        It is called only if the graph has other tasks than the run's, after every
        `before_session_run`. All feeds are known by then, so `run_context.task` can say which
        fetches belong to this run.
        """
        return None

    @_hookspec
    def after_session_run(
        self, run_context: SessionRunContext, run_result: SessionRunResult
    ) -> None:
        """Called after that run if it succeeded, once its updates are in place.

        The fetches in `run_result` come from the run, so a variable has the value that the run
        began with. `run_context.session.get` gives the updated one.
        """

    @_hookspec
    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        """Called when anyone calls `session.report`."""

    @_hookspec
    def while_stopped(self, session: Session, cause: str) -> None:
        """Called when training has stopped, and again whenever the user's program uses the session.

        `cause` is "read" before the program reads the weights or `should_stop`, or saves; "fetch"
        before it runs a tensor that it has not run before; and otherwise "stop".
        """

    @_hookspec
    def after_clear_stop(self, session: Session) -> None:
        """Called after `session.clear_stop()`. A hook that still wants a stop must ask again."""

    @_hookspec
    def after_last_step(self, session: Session) -> None:
        """Called when a hook is about to replace the last weights: the last chance to see them."""

    @_hookspec
    def end(self, session: Session) -> None:
        """Called when the session closes after a clean finish or the end of the data.

        The session is still usable. Every hook is called, even if an earlier one raises.
        """

    @_hookspec
    def on_error(self, session: Session, error: BaseException) -> None:
        """Called in place of `end` when an exception leaves the session's `with` block."""


# The names of each hookspec's arguments.
SPECS = {
    name: list(inspect.signature(spec).parameters)[1:]
    for name, spec in vars(Hook).items()
    if inspect.isfunction(spec)
}
