"""The `SpikeRollback` hook, which undoes the training that led to a jump in the loss."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import numflow as nf
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NumflowError

_NUMBER = int | float | np.integer | np.floating
_REMEMBERED_CHECKS = 20
_CONFIRMATIONS = 5  # One high loss may be a hard batch. Spoilt weights are bad on every batch.
_MOST_SKIPS = 20  # If `NanGuard` skips more in one update, the weights may be at fault.
_LONGEST_DOUBT = 100  # In steps.
_LEAST_RISE = 0.01  # As a share of the first loss. A loss near 0 varies by large factors.


class LossSpikeError(NumflowError):
    """The loss went on spiking, however often training was rolled back."""


class _Skips:
    """Counts the batches that `guards` skip at one step. A session asks hooks after each skip."""

    def __init__(self, guards: Sequence[nf.hooks.NanGuard]) -> None:
        self._guards, self._step = guards, -1
        self._before = self._total = sum(guard.skipped for guard in guards)

    def at(self, step: int) -> int:
        """How many have been skipped since the global step became `step`."""
        if step != self._step:
            self._step, self._before = step, self._total
        self._total = sum(guard.skipped for guard in self._guards)
        return self._total - self._before


class SpikeRollback(nf.hooks.Recorder):
    """Checks the loss every `every` steps, and rolls training back if it has spiked.

    A check's loss is computed before that step's update, so only the next check can show that the
    snapshot taken after it is sound. A rollback therefore goes to the last snapshot but one.

    With `NanGuard(skip=True)`, spoilt weights never reach a check, since every batch is skipped.
    So a long row of skipped batches is a spike too, unless it goes on right after a rollback.

    Args:
        every: The number of steps between checks.
        factor: A spike is a loss that is not finite, or that stays above this many times the
            highest of the last 20 checks for five steps.
        attempts: The most rollbacks that may be spent on getting past one spike.
        slowdown: Multiplies each optimizer's `lr_scale` at every such attempt but the first.
        loss: A scalar tensor or its name, watched in place of the optimizers' losses.

    Attributes:
        rollbacks: How many times the job has been rolled back.
    """

    reports_metrics = True
    _guards: Sequence[nf.hooks.NanGuard] = ()

    def __init__(
        self,
        *,
        every: int = 100,
        factor: float = 4.0,
        attempts: int = 5,
        slowdown: float = 0.5,
        loss: Any = None,
    ) -> None:
        if not (isinstance(factor, _NUMBER) and factor > 1):
            raise InvalidArgumentError(f"factor must be a number above 1, not {factor!r}.")
        if not (isinstance(attempts, int | np.integer) and attempts > 0):
            raise InvalidArgumentError(f"attempts must be a positive integer, not {attempts!r}.")
        if not (isinstance(slowdown, _NUMBER) and 0 < slowdown <= 1):
            raise InvalidArgumentError(f"slowdown must be in (0, 1], not {slowdown!r}.")
        super().__init__(None if loss is None else {"loss": loss}, every=every)
        self.every, self.attempts = int(every), int(attempts)
        self.factor, self.slowdown = float(factor), float(slowdown)
        self.trigger_at_end = False
        self.rollbacks, self._keeps_state = 0, False
        self._forget()

    def _forget(self) -> None:
        # For each loss: its first value, its latest sound ones, and its run of steps too high.
        self._first: dict[str, float] = {}
        self._recent: dict[str, list[float]] = {}
        self._high: dict[str, list[int]] = {}
        self._safe: Mapping[str, Any] | None = None  # Where a rollback goes.
        self._newest: Mapping[str, Any] | None = None  # It awaits the next check.
        # The rollbacks since training last got past `_spiked_at`, the furthest step with a spike.
        self._failures, self._spiked_at = 0, 0

    def begin(self, graph: nf.Graph) -> None:
        super().begin(graph)
        if not self.fetches:
            raise FailedPreconditionError("SpikeRollback needs loss=: no optimizer has a loss.")
        self._scales = list(dict.fromkeys(optimizer.lr_scale for optimizer in graph.optimizers))
        self.rollbacks, self._keeps_state = 0, False
        self._forget()

    def after_session_creation(self, session: nf.Session) -> None:
        hooks = nf.hooks.SessionStatus(session).hooks
        self._guards = [x for x in hooks if isinstance(x, nf.hooks.NanGuard) and x.skip]
        self._skips = _Skips(self._guards)

    def next_due(self, step: int) -> int | float | None:
        if self._is_stuck(step):
            return 0.0
        # The first step is a check, and so is each step after a loss that is too high.
        return step + 1 if self._high or not self._recent else super().next_due(step)

    def train_from(self, session: nf.Session, step: int) -> None:
        # Not when the session opens, since the script may yet load weights.
        if self._safe is None:
            self._safe = session.snapshot(without=self)

    @nf.hookimpl(trylast=True)  # A snapshot holds the other hooks' state after this step.
    def after_session_run(
        self, run_context: nf.hooks.SessionRunContext, run_result: nf.hooks.SessionRunResult
    ) -> None:
        if self._is_stuck(step := run_context.current_step) and run_context.trains:
            self._roll_back(run_context.session, step, f"over {_MOST_SKIPS} batches were skipped")
        else:
            super().after_session_run(run_context, run_result)

    def on_metrics(self, session: nf.Session, step: int, metrics: dict[str, Any]) -> None:
        """Ignores reports: only the loss is watched."""

    def record(self, session: nf.Session, step: int, values: dict[str, Any]) -> None:
        doubted = self._high
        # A task that has stopped training can never confirm its high loss.
        self._high = {tag: x for tag, x in doubted.items() if step < x[0] + _LONGEST_DOUBT}
        for tag, loss in values.items():
            steps = [*self._high.pop(tag, ()), step]
            is_high = loss > self._limit(tag)
            if not math.isfinite(loss) or (is_high and len(steps) == _CONFIRMATIONS):
                self._roll_back(session, step, f"{tag} spiked to {loss:.6g}")
                return
            if is_high:
                self._high[tag] = steps
            elif tag in doubted or not doubted:
                self._first.setdefault(tag, loss)
                self._recent[tag] = [*self._recent.get(tag, ()), loss][-_REMEMBERED_CHECKS:]
        if self._high:
            return
        if step >= self._spiked_at:
            self._failures = 0
        # With several tasks, one check takes several steps, and only its first takes a snapshot.
        if self._newest is None or step // self.every > self._newest["step"] // self.every:
            self._safe, self._newest = self._newest or self._safe, session.snapshot(without=self)

    def after_restore(self, session: nf.Session, step: int) -> None:
        super().after_restore(session, step)
        if not self._keeps_state:  # The snapshots are of another course of training.
            self._forget()
        self._keeps_state, self._skips = False, _Skips(self._guards)

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint: the recent losses, the counts, and both snapshots."""
        return {
            "rollbacks": self.rollbacks,
            "first": dict(self._first),
            "recent": dict(self._recent),
            "high": dict(self._high),
            "failures": self._failures,
            "spiked_at": self._spiked_at,
            "safe": self._safe,
            "newest": self._newest,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""
        self.rollbacks, self._recent = state["rollbacks"], dict(state["recent"])
        self._first, self._high = dict(state["first"]), dict(state["high"])
        self._failures, self._spiked_at = state["failures"], state["spiked_at"]
        self._safe, self._newest, self._keeps_state = state["safe"], state["newest"], True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_scales": [], "_safe": None, "_newest": None}

    def _is_stuck(self, step: int) -> bool:
        """Whether batch after batch is skipped, with other weights than the safe snapshot's."""
        if not self._guards or self._skips.at(step) <= _MOST_SKIPS:
            return False
        return self._safe is not None and self._safe["step"] < step

    def _limit(self, tag: str) -> float:
        """The highest loss that is no spike. A negative loss may rise by a multiple of its size."""
        recent, first = self._recent.get(tag, ()), self._first.get(tag, 0)
        rise = max((self.factor - 1) * max(map(abs, recent), default=0), _LEAST_RISE * abs(first))
        return max(recent) + rise if rise else math.inf

    def _roll_back(self, session: nf.Session, step: int, reason: str) -> None:
        """Restores the safe snapshot, with the data where it is. Raises after the last attempt."""
        assert self._safe is not None
        back = self._safe["step"]
        self._newest, self._high, self._keeps_state = None, {}, True
        session.restore(self._safe, rewind_data=False)
        if self._failures == self.attempts:
            self._failures = 0
            raise LossSpikeError(
                f"At step {step}, {reason}, after {self.attempts} rollbacks that did not get past "
                f"step {self._spiked_at}. The session is back at step {back}. Lower the learning "
                "rate, clip the gradients, or raise factor if the loss is only noisy."
            )
        self.rollbacks += 1
        self._failures, self._spiked_at = self._failures + 1, max(self._spiked_at, step)
        line = f"step {step}: {reason}; going back to step {back}"
        if self._failures > 1 and self.slowdown < 1:
            session.set({scale: session.get(scale) * self.slowdown for scale in self._scales})
            self._safe = session.snapshot(without=self)  # So that the next attempt slows further.
            line += f", at {self.slowdown:g} times the rate"
        nf.hooks.log(line)
        session.report({"rollbacks": self.rollbacks})
