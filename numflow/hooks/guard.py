"""The hook that keeps NaN and infinity out of the variables."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numflow._arguments import integer
from numflow.errors import NonFiniteError
from numflow.graph.core import Graph, Operation, Tensor
from numflow.hooks.logger import log
from numflow.hooks.spec import Hook
from numflow.ops import api as ops
from numflow.runtime.additions.checks import PendingUpdate
from numflow.runtime.session import Session


class NanGuard(Hook):
    """Raises `NonFiniteError` in place of an update whose loss or gradients are NaN or infinite.

    The checks are compiled into the step, so the loop stays native. In a run without an optimizer,
    it checks what is written to trainable variables.

    Args:
        skip: Leaves the bad batch out, and goes on with the next. With `Accumulate` the window
            keeps its other micro-batches, and with workers only that worker's batch is left out.
        max_skips: It raises after all once it has skipped so many batches at one global step.

    Attributes:
        skipped: How many batches the job has left out.
    """

    declares_all_metrics = True
    skip, max_skips, skipped = False, 1000, 0  # For pickles that lack them.
    _step = _skips_at_step = 0

    def __init__(self, *, skip: bool = False, max_skips: int = 1000) -> None:
        self.skip, self.max_skips = bool(skip), integer("max_skips", max_skips, 1)

    def begin(self, graph: Graph) -> None:
        self.skipped = self._step = self._skips_at_step = 0

    def after_session_creation(self, session: Session) -> None:
        on_failure = self._count if self.skip else None
        session.add_checks(_finite_checks, error=NonFiniteError, on_failure=on_failure)

    def state_dict(self) -> dict[str, Any]:
        """The count of skipped batches, for checkpoints."""
        return {"skipped": self.skipped}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Takes the count of skipped batches from a checkpoint."""
        self.skipped, self._skips_at_step = integer("skipped", state["skipped"]), 0

    def _count(self, step: int, error: Exception) -> bool:
        """Counts a bad batch, and says whether to go on without it."""
        if step != self._step:
            self._step, self._skips_at_step = step, 0
        if self._skips_at_step == self.max_skips:
            self._skips_at_step = 0
            error.add_note(
                f"  NanGuard has already skipped {self.max_skips:,} batches at this step, so the "
                "model may have diverged. If it is only the data, raise max_skips."
            )
            return False
        self.skipped, self._skips_at_step = self.skipped + 1, self._skips_at_step + 1
        if self.skipped & (self.skipped - 1) == 0:  # The 1st, 2nd, 4th, 8th and so on.
            log(f"NanGuard: {self.skipped:,} skipped. {str(error).splitlines()[0]}")
        return True


def _finite_checks(update: PendingUpdate) -> list[Operation]:
    """Builds the checks of one update: of its loss, of each gradient, and of each new value."""
    subjects = [] if update.loss is None else [(f"The loss {update.loss.name!r}", update.loss)]
    for gradient, w in update.gradients:
        values = gradient if isinstance(gradient, Tensor) else gradient.values
        subjects.append((f"The gradient of {w.name!r}", values))
    subjects += [(f"The new value of {w.name!r}", x) for x, w in update.values]
    return [ops.check(ops.isfinite(x), f"{subject} is NaN or infinite") for subject, x in subjects]
