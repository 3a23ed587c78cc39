"""A session's hooks, in the order in which each phase calls them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from numflow import discovery
from numflow.errors import InvalidArgumentError
from numflow.hooks import named, plateau
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.dispatch.due_times import DueTimes
from numflow.hooks.logger import TensorLogger
from numflow.hooks.saver import CheckpointSaver, restore_newest
from numflow.hooks.spec import Hook
from numflow.hooks.stopping import SessionStopAtStep, StopAtStep
from numflow.hooks.support import interrupts
from numflow.hooks.support.bare import has_stopped, state_of
from numflow.hooks.triggered import TriggeredHook
from numflow.hooks.watcher import Watcher, is_built_in
from numflow.runtime.session import Session, engine_of


class HookList:
    """A session's hooks, and the phases in which all of them are called.

    The order is as listed, then installed plugins by name. Savers come last, so that they save what
    the other hooks did.

    Attributes:
        adapters: The hooks, in that order.
        has_savers: Whether any hook is a `CheckpointSaver`.
        has_stoppers: Whether any hook is an `EarlyStopping`.
        has_end: Whether any hook implements `end`.
    """

    def __init__(self, hooks: Iterable[Any], with_plugins: bool) -> None:
        if isinstance(hooks, str) or not isinstance(hooks, Iterable):
            raise InvalidArgumentError(f"hooks must be a list of hooks, not {hooks!r}.")
        listed = [named.make(h, {}, with_plugins) if isinstance(h, str) else h for h in hooks]
        listed = [SessionStopAtStep(h) if type(h) is StopAtStep else h for h in listed]
        installed = discovery.installed_plugins() if with_plugins else []
        found = [*map(HookAdapter, listed), *(HookAdapter(p.instance(), p.name) for p in installed)]
        self.adapters = sorted(found, key=lambda x: isinstance(x.hook, CheckpointSaver))
        self._savers = [x.hook for x in found if isinstance(x.hook, CheckpointSaver)]
        self._for_runs = [x for x in self.adapters if x.is_scheduled or x.sees_every_run]
        # With no `next_due` to call, the same hooks are due at every step.
        self._fixed_due_times = (
            None
            if any(x.is_scheduled or x.may_warn for x in self._for_runs)
            else DueTimes(self._for_runs, 0)
        )
        self.has_savers = bool(self._savers)
        self.has_stoppers = any(isinstance(x.hook, plateau.EarlyStopping) for x in found)
        self.has_end = any(x.implements("end") for x in self.adapters)

    def due_times(self, step: int) -> DueTimes:
        """Asks the hooks when they are next due."""
        return self._fixed_due_times or DueTimes(self._for_runs, step)

    def call_all(self, spec: str, *arguments: Any) -> None:
        for hook in self.adapters:
            hook.call(spec, *arguments)

    def open(self, session: Session) -> None:
        """Restores the newest checkpoint and starts the hooks, at first and after each failure."""
        restore_newest(self._savers, session)
        for x in self.adapters:
            if isinstance(x.hook, TriggeredHook):
                x.hook._forget_firings()
        self.call_all("after_session_creation", session)

    def restore_best(self, session: Session, is_reading: bool) -> None:
        """Puts `EarlyStopping`'s best weights in place, if training has stopped.

        Hooks' final firings come first: they are about the last weights, which may be the best.
        `is_reading` says that the caller is reading the weights or `should_stop`.
        """
        if not has_stopped(session) or plateau.best_weights_are_in_place(session):
            return
        state, stopper = state_of(session), plateau.deciding_stopper(session)
        if stopper is None or state.is_closing or stopper._awaits_report(session, is_reading):
            return
        state.is_closing = True  # This keeps the final firings' reports out of checkpoints.
        try:
            self._fire_at_end(session)
            stopper = plateau.deciding_stopper(session) or stopper
            stopper.restore(session)
        except KeyboardInterrupt as error:
            interrupts.mark(error, "the return to the best weights")
            raise
        finally:
            state.is_closing = False

    def require_reports(self, session: Session) -> None:
        """Refuses a watched metric that no hook can report.

        It is called before an endless loop, during which the caller cannot report the metric.
        """
        if not any(map(_may_report, self.adapters)):
            for watcher in (x.hook for x in self.adapters if isinstance(x.hook, Watcher)):
                watcher._require_reports(session)

    def _fire_at_end(self, session: Session) -> None:
        """Makes the final firing of each triggered hook but the savers, with reporters first."""
        for x in sorted(self.adapters, key=lambda x: not _is_reporter(x.hook)):
            if isinstance(x.hook, TriggeredHook) and not isinstance(x.hook, CheckpointSaver):
                try:
                    x.hook._fire_at_end(session)
                except Exception as error:
                    error.add_note(f"  in the last firing of the hook {x.name}")
                    raise

    def close(self, session: Session, error: BaseException | None) -> None:
        """Calls each hook's `end`, or `on_error` if there is an `error`, even if some raise.

        The first error is the one that the caller gets, and it carries the later ones as notes.
        """
        first = error
        in_order = sorted(self.adapters, key=lambda x: not _is_reporter(x.hook))
        if error is None and not engine_of(session).is_closed and plateau.deciding_stopper(session):
            try:
                self._fire_at_end(session)  # Before an `end` puts the best weights in place.
            except BaseException as failure:
                first = failure
        for hook in () if engine_of(session).is_closed else self.adapters if error else in_order:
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
            saver._release_folder(session)
        if first is not None and first is not error:
            raise first


def _may_report(x: HookAdapter) -> bool:
    """Whether a hook may report metrics whose names are not known in advance."""
    # A recorder, such as the plugin History, only listens to reports.
    is_recorder = isinstance(x.hook, TensorLogger) and x.implements("on_metrics")
    return not (is_built_in(x.hook) or is_recorder or set(x.specs) <= {"numflow_hooks"})


def _is_reporter(hook: object) -> bool:
    return isinstance(hook, Hook) and hook._is_reporter
