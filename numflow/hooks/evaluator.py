"""The hook that measures the model on held-out data."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph
from numflow.hooks.averaging import AverageWeights
from numflow.hooks.logger import log, one_line
from numflow.hooks.run import SessionRunResult
from numflow.hooks.support import lookup
from numflow.hooks.support.status import SessionStatus
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger
from numflow.runtime.evaluation import Evaluation
from numflow.runtime.session import Session


class Evaluator(TriggeredHook):
    """Averages `metrics` over one epoch of the dataset that they come from, and reports them.

    `metrics` and `feeds` are as for `nf.Evaluation`, which computes the averages.

    With `weights`, an `AverageWeights` of the same session, it measures the averaged model.

    Attributes:
        values: The latest results.
    """

    reports_metrics = reports_held_out = declares_all_metrics = defers_ctrl_c = True
    weights: AverageWeights | None = None

    def __init__(
        self,
        metrics: Mapping[str, Any],
        trigger: HookTrigger,
        trigger_at_end: bool = True,
        *,
        feeds: Mapping[Any, Any] | None = None,
        log: bool = True,
        weights: AverageWeights | None = None,
    ) -> None:
        super().__init__(trigger, trigger_at_end)
        self.metrics, self.feeds, self.log = lookup.tagged(self, metrics), feeds, log
        if weights is not None and not isinstance(weights, AverageWeights):
            raise InvalidArgumentError(f"weights must be an AverageWeights, not {weights!r:.80}.")
        self.weights = weights
        self.values: dict[str, float] = {}

    @property
    def declared_metrics(self) -> tuple[str, ...]:  # type: ignore[override]
        """The names of `metrics`."""
        return tuple(self.metrics)

    def begin(self, graph: Graph) -> None:
        self.values = {}
        self._evaluation = Evaluation(graph, self.metrics, self.feeds, name="an Evaluator")

    def after_session_creation(self, session: Session) -> None:
        if self.weights and not any(x is self.weights for x in SessionStatus(session).hooks):
            raise InvalidArgumentError(
                "The Evaluator's weights are not being averaged. List that AverageWeights among "
                "the session's hooks."
            )

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        with self.weights.applied(session) if self.weights else contextlib.nullcontext():
            self.values = self._evaluation.run(session)
        if self.log:
            log(f"step {step}: {one_line(self.values)}")
        session.report(self.values)

    def __getstate__(self) -> dict[str, Any]:
        given = {
            "metrics": lookup.as_names(self.metrics),
            "feeds": lookup.keys_as_names(self.feeds),
        }
        return vars(self) | given | {"_evaluation": None}
