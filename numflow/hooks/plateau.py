"""Hooks that act when a reported metric stops improving."""

from __future__ import annotations

from collections.abc import Generator
from typing import Any

import numpy as np

from numflow._arguments import real
from numflow._memory import Array
from numflow.errors import FailedPreconditionError
from numflow.graph.core import Graph
from numflow.hooks.logger import log
from numflow.hooks.run import SessionRunContext
from numflow.hooks.spec import hookimpl
from numflow.hooks.stopping import Stopper
from numflow.hooks.support.status import SessionStatus
from numflow.hooks.support.watcher import Watcher
from numflow.runtime.session import Session

Weights = dict[str, Array]


class EarlyStopping(Watcher, Stopper):
    """Stops when `patience` reports of the metric `monitor` in a row have not improved on the best.

    `mode` is "min" or "max". It may be left out for well-known names, such as `val_loss` and
    `accuracy`. With `restore_best`, the model's variables go back to those of the best report once
    training has stopped, for whatever reason. If it goes on, it does so from the last ones.
    """

    declares_all_metrics = True
    _weights: Weights  # The weights at the best report.
    _trained: Weights | None  # The last weights, while the best ones are in their place.
    _shown: Weights | None = None  # The weights that were put in place of the last, if known.
    # The step at which training went on after a stop, and the weights that were in place then.
    _left: tuple[int, Weights] | None = None
    # The state before a report that was made only because training stopped, and that report's step.
    _before_closing: dict[str, Any] | None
    _closing_step: int | None = None
    _reported_at: int | None = None  # The step of the last report.
    _reporter = "caller"  # Who made the last report: "hook", "caller" or "caller after a stop".

    def __init__(
        self,
        monitor: str,
        *,
        patience: int = 5,
        mode: str | None = None,
        min_delta: float = 0.0,
        restore_best: bool = True,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta)
        self.restore_best = restore_best

    def after_session_creation(self, session: Session) -> None:
        super().after_session_creation(session)
        if self._trained is not None:
            self._shown = _weights_of(session)

    @hookimpl(specname="on_metrics", tryfirst=True)
    def _mark_report(self, session: Session) -> None:
        if self._trained is not None:
            SessionStatus(session).is_about_best = True

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        if (value := self._watched_value(session, step, metrics)) is None or self._has_stopped:
            return
        status = SessionStatus(session)
        if status.is_about_best:
            return
        self._forget_earlier_stop(step)
        if status.is_closing:
            self._before_closing, self._closing_step = self.state_dict(), step
        if not status.is_callers_report:
            self._reporter = "hook"
        else:
            self._reporter = "caller after a stop" if status.has_stopped else "caller"
        self._reported_at = step
        if self._record_if_best(value, step):
            # Another `EarlyStopping` may just have replaced the last weights with its own best.
            if self.restore_best:
                self._weights, self._left = self._trained or _weights_of(session), None
        elif not status.is_closing:
            self._waited += 1
            if self._waited >= self.patience:
                log(f"step {step}: stopping; {self._describe_best()}")
                self._has_acted = True
                self._stop()
                self.restore(session)

    def while_stopped(self, session: Session, cause: str) -> None:
        """Puts the best weights in place, once the hooks have seen the last, which may be best."""
        if self is not _deciding_stopper(session) or _best_weights_are_in_place(session):
            return
        # Once the caller has reported, a new fetch is not its usual evaluation.
        has_reported = any(x._reported_at is not None for x in _stoppers(session))
        if not self._awaits_report(session, cause == "read" or (cause == "fetch" and has_reported)):
            SessionStatus(session).announce_last_step()
            (_deciding_stopper(session) or self).restore(session)

    @hookimpl(specname="end", wrapper=True)
    def _show_last_weights(self, session: Session) -> Generator[None, Any, Any]:
        if self is _deciding_stopper(session):
            SessionStatus(session).announce_last_step()
        return (yield)

    def end(self, session: Session) -> None:
        super().end(session)
        if self is _deciding_stopper(session) and not _best_weights_are_in_place(session):
            self.restore(session)

    def next_due(self, step: int) -> float | None:
        return None if self._trained is None else 0.0

    def before_session_run(self, run_context: SessionRunContext) -> None:
        if run_context.trains:
            self._put_back_last_weights(run_context.session, run_context.step)

    def restore(self, session: Session) -> None:
        """Sets the model's variables to those of the best report, if they were kept."""
        self._forget_earlier_stop(SessionStatus(session).step)
        if not (best := self._left[1] if self._left and self.restore_best else self._weights):
            return
        stoppers = self, *_stoppers(session)
        last = next((x._trained for x in stoppers if x._trained is not None), None)
        last = _weights_of(session) if last is None else last
        _set_weights(session, best)
        for stopper in stoppers:  # A later session may have any one of these hooks.
            stopper._trained, stopper._shown = last, best

    def state_dict(self) -> dict[str, Any]:
        own = {"weights": self._weights, "reporter": self._reporter}
        return (self._before_closing or super().state_dict() | own) | {"trained": self._trained}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._weights = state["weights"] if self.restore_best else {}
        self._trained, self._reporter = state["trained"], state.get("reporter", "caller")
        self._shown = self._left = self._before_closing = self._reported_at = None

    def _put_back_last_weights(self, session: Session, step: int) -> None:
        """Replaces the best weights, if they are in place, except those that the user has set."""
        if (last := self._trained) is None:
            return
        now = _weights_of(session)
        shown = now if self._shown is None else now | self._shown
        kept = [name for name in now if name in last and _is_same(now[name], shown[name])]
        _set_weights(session, {name: last[name] for name in kept})
        for stopper in self, *_stoppers(session):
            stopper._trained, stopper._shown, stopper._left = None, None, (step, now)

    def _forget_run_losses(self, session: Session) -> None:
        super()._forget_run_losses(session)
        self._put_back_last_weights(session, SessionStatus(session).step)
        self._weights, self._left, self._before_closing = {}, None, None
        has_stopped = SessionStatus(session).has_stopped
        self._reporter = "caller after a stop" if has_stopped else "caller"

    def _is_out_of_patience(self) -> bool:
        return self._waited >= self.patience

    def _renew_patience(self) -> None:
        self._waited = 0

    def _forget(self) -> None:
        super()._forget()
        self._weights, self._trained, self._reporter = {}, None, "caller"
        self._shown = self._left = self._before_closing = self._reported_at = None

    def _forget_earlier_stop(self, step: int) -> None:
        """Forgets an earlier stop, and the report that it caused, once the step has changed."""
        if self._before_closing and step != self._closing_step:
            self.load_state_dict(self.state_dict())
        if self._left and step != self._left[0]:
            self._left = None

    def _awaits_report(self, session: Session, is_reading: bool) -> bool:
        """Whether the caller may yet evaluate the last weights, which have to stay until then.

        `is_reading` says that the caller is reading the weights or `should_stop`. That ends the
        wait, unless the caller's last report also came after a stop, as in a loop over epochs.
        """
        status = SessionStatus(session)
        is_declared = self._is_run_loss is not False and self.monitor in status.declared_metrics
        if self._reporter == "hook" or is_declared or self._reported_at == status.step:
            return False
        return self._reporter == "caller after a stop" or not is_reading

    def _describe_best(self) -> str:
        if self.best is None:
            return f"{self.monitor} was never finite"
        return f"the best {self.monitor} was {self.best:.6g}, at step {self.best_step}"


def _stoppers(session: Session) -> list[EarlyStopping]:
    return [hook for hook in SessionStatus(session).hooks if isinstance(hook, EarlyStopping)]


def _deciding_stopper(session: Session) -> EarlyStopping | None:
    """The hook that chooses the weights: the one that stopped, or else the last listed."""
    found = [stopper for stopper in reversed(_stoppers(session)) if stopper.restore_best]
    return max(found, key=lambda x: (x._has_stopped, bool(x._weights)), default=None)


def _best_weights_are_in_place(session: Session) -> bool:
    """Whether the variables hold the best weights, and not the last ones."""
    return any(stopper._trained is not None for stopper in _stoppers(session))


def _weights_of(session: Session) -> Weights:
    return {v.name: session.get(v) for v in SessionStatus(session).weights}


def _set_weights(session: Session, weights: Weights) -> None:
    session.set({v: weights[v.name] for v in session.graph.variables if v.name in weights})


def _is_same(a: Array, b: Array) -> bool:
    return np.array_equal(a, b, equal_nan=True)


class ReduceOnPlateau(Watcher):
    """Multiplies `lr_scale` by `factor` when `patience` reports in a row have not improved.

    It never goes below `min_scale`. All of the graph's optimizers are scaled. `mode` is as for
    `EarlyStopping`.
    """

    declares_all_metrics = True

    def __init__(
        self,
        monitor: str,
        *,
        factor: float = 0.1,
        patience: int = 5,
        mode: str | None = None,
        min_delta: float = 0.0,
        min_scale: float = 0.0,
    ) -> None:
        super().__init__(monitor, patience, mode, min_delta)
        self.factor, self.min_scale = real("factor", factor, below=1), real("min_scale", min_scale)

    def begin(self, graph: Graph) -> None:
        super().begin(graph)
        if not graph.optimizers:
            raise FailedPreconditionError("ReduceOnPlateau needs a graph with an optimizer.")

    def on_metrics(self, session: Session, step: int, metrics: dict[str, Any]) -> None:
        value, status = self._watched_value(session, step, metrics), SessionStatus(session)
        if value is None or status.is_closing or status.is_about_best:
            return
        if self._record_if_best(value, step):
            return
        self._waited += 1
        if self._waited >= self.patience:
            self._waited, self._has_acted = 0, True
            for scale in dict.fromkeys(o.lr_scale for o in session.graph.optimizers):
                if (old := session.get(scale)) > self.min_scale:
                    session.set({scale: (new := max(old * self.factor, self.min_scale))})
                    log(f"step {step}: {self.monitor} has levelled off; {scale.name} = {new:.6g}")
