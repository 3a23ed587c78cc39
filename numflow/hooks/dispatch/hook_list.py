"""A session's hooks, in the order in which each phase calls them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numflow import discovery
from numflow.errors import InvalidArgumentError
from numflow.hooks import named, plateau
from numflow.hooks.dispatch import interrupts, monitoring
from numflow.hooks.dispatch.adapter import Registered
from numflow.hooks.dispatch.due import Schedule
from numflow.hooks.logger import TensorLogger
from numflow.hooks.saver import CheckpointSaver, restore_newest
from numflow.hooks.spec import Hook
from numflow.hooks.stopping import OwnStopAtStep, StopAtStep
from numflow.hooks.triggered import TriggeredHook
from numflow.hooks.watcher import Watcher, is_built_in
from numflow.runtime.session import Session


class Roster:
    """As listed, then installed plugins by name. Savers come last, to see what the others did."""

    def __init__(self, hooks: Iterable[Any], with_plugins: bool) -> None:
        if isinstance(hooks, str) or not isinstance(hooks, Iterable):
            raise InvalidArgumentError(f"hooks must be a list of hooks, not {hooks!r}.")
        listed = [named.make(h, {}, with_plugins) if isinstance(h, str) else h for h in hooks]
        listed = [OwnStopAtStep(h) if type(h) is StopAtStep else h for h in listed]
        installed = discovery.installed_plugins() if with_plugins else []
        found = [*map(Registered, listed), *(Registered(p.instance(), p.name) for p in installed)]
        self.hooks = sorted(found, key=lambda x: isinstance(x.hook, CheckpointSaver))
        self._savers = [x.hook for x in found if isinstance(x.hook, CheckpointSaver)]
        self.for_runs = [x for x in self.hooks if x.is_scheduled or x.sees_every_run]
        # With no hook to ask, the schedule is always the same.
        self._schedule = (
            None
            if any(x.is_scheduled or x.may_warn for x in self.for_runs)
            else Schedule(self.for_runs, 0)
        )
        self.has_savers = bool(self._savers)
        self.has_stoppers = any(isinstance(x.hook, plateau.EarlyStopping) for x in found)
        self.has_end = any(x.implements("end") for x in self.hooks)

    def schedule(self, step: int) -> Schedule:
        return self._schedule or Schedule(self.for_runs, step)

    def tell(self, spec: str, *arguments: Any) -> None:
        for hook in self.hooks:
            hook.call(spec, *arguments)

    def open(self, session: Session) -> None:
        """At the start, and after each failure that is recovered from."""
        restore_newest(self._savers, session)
        for x in self.hooks:
            if isinstance(x.hook, TriggeredHook):
                x.hook._forget_firings()
        self.tell("after_session_creation", session)

    def restore_best(self, session: Session, is_asked: bool) -> None:
        """Puts `EarlyStopping`'s best weights in place, if training has stopped.

        Hooks' last firings come first: they are about the last weights, which may be the best.
        """
        if not monitoring.has_stopped(session) or plateau.shows_best(session):
            return
        state, keeper = monitoring.of(session), plateau.keeper(session)
        if keeper is None or state.is_closing or keeper._awaits_report(session, is_asked):
            return
        state.is_closing = True  # So that these reports stay out of checkpoints.
        try:
            self._fire_at_end(session)
            keeper = plateau.keeper(session) or keeper
            keeper.restore(session)
        except KeyboardInterrupt as error:
            interrupts.mark(error, "the return to the best weights")
            raise
        finally:
            state.is_closing = False

    def require_reports(self, session: Session) -> None:
        """Before a loop that gives the caller no turn: refuses a metric that no hook can report."""
        if not any(map(_may_report, self.hooks)):
            for watcher in (x.hook for x in self.hooks if isinstance(x.hook, Watcher)):
                watcher._require_reports(session)

    def _fire_at_end(self, session: Session) -> None:
        for x in sorted(self.hooks, key=lambda x: not _is_reporter(x.hook)):
            if isinstance(x.hook, TriggeredHook) and not isinstance(x.hook, CheckpointSaver):
                try:
                    x.hook._fire_at_end(session)
                except Exception as error:
                    error.add_note(f"  in the last firing of the hook {x.name}")
                    raise

    def close(self, session: Session, error: BaseException | None) -> None:
        """Every hook is closed. The first error wins, and carries the later ones as notes."""
        first = error
        in_order = sorted(self.hooks, key=lambda x: not _is_reporter(x.hook))
        if error is None and not session._engine.is_closed and plateau.keeper(session):
            try:
                self._fire_at_end(session)  # Before any `end` takes the last weights away.
            except BaseException as failure:
                first = failure
        for hook in () if session._engine.is_closed else self.hooks if error else in_order:
            try:
                if error is None:
                    hook.call("end", session)
                else:
                    hook.call("on_error", session, error)
            except BaseException as failure:
                if first is None:
                    first = failure
                elif failure is not first:
                    first.add_note(f"  and on closing, the hook {hook.name} raised {failure!r}")
        for saver in self._savers:
            saver._release(session)
        if first is not None and first is not error:
            raise first


def _may_report(x: Registered) -> bool:
    """Whether a hook may report metrics whose names are not known in advance."""
    is_recorder = isinstance(x.hook, TensorLogger) and x.implements("on_metrics")  # As History is.
    return not (is_built_in(x.hook) or is_recorder or set(x.specs) <= {"numflow_hooks"})


def _is_reporter(hook: object) -> bool:
    return isinstance(hook, Hook) and hook._is_reporter
