"""The hookspecs: when each method of a hook runs, and what its result means.

Hooks are called in the order listed, then installed plugins by name. An implementation may leave
out arguments. An exception in a hook's method reaches the caller with a note that names the hook.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pluggy

from numflow.graph.core import Graph
from numflow.hooks.run import SessionRunArgs, SessionRunContext, SessionRunResult
from numflow.runtime.session import Session

PROJECT = "numflow"
hookimpl = pluggy.HookimplMarker(PROJECT)
_hookspec = pluggy.HookspecMarker(PROJECT)


class Hook:
    """The hookspecs, and a base class whose methods need no `nf.hookimpl` marker.

    A hook that has both `state_dict()` and `load_state_dict(state)` is part of checkpoints. Its
    state is made of JSON's types and NumPy arrays.
    """

    # Whether the hook reports metrics. If so it ends first, while its listeners are still open.
    _is_reporter = False

    @_hookspec(firstresult=True)
    def numflow_hooks(self) -> dict[str, Callable[..., Any]] | None:
        """Returns an installed plugin's hook factories, by the names that users ask for."""
        return None

    @_hookspec
    def begin(self, graph: Graph) -> None:
        """Called once, inside `with graph:`, before the session opens: add ops, reset state."""

    @_hookspec
    def after_session_creation(self, session: Session) -> None:
        """Called when the variables have their values. `session` is bare: it calls no hooks.

        It is called again after each recovery from an `UnavailableError`.
        """

    @_hookspec(firstresult=True)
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

    @_hookspec(firstresult=True)
    def before_session_run(self, run_context: SessionRunContext) -> SessionRunArgs | None:
        """Called before a run for which the hook is due. The result is merged into that run."""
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
    def end(self, session: Session) -> None:
        """Called when the session closes after a clean finish or the end of the data.

        The session is still usable. Every hook is called, even if an earlier one raises.
        """

    @_hookspec
    def on_error(self, session: Session, error: BaseException) -> None:
        """Called in place of `end` when an exception leaves the session's `with` block."""
