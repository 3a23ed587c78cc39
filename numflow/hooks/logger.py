"""Logging tensors."""

from __future__ import annotations

import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph.graph import Graph
from numflow.graph.node import Node
from numflow.hooks.run import SessionRunResult
from numflow.hooks.triggered import Elapsed, TriggeredHook
from numflow.hooks.triggers import HookTrigger, StepHookTrigger
from numflow.runtime import requests
from numflow.runtime.session import Session

_logger = logging.getLogger("numflow")
if _logger.level == logging.NOTSET:
    _logger.setLevel(logging.INFO)


def log(line: str) -> None:
    """Logs at INFO under `numflow`; where logging is not set up, to standard error."""
    if _logger.hasHandlers():
        _logger.info("%s", line)
    elif _logger.isEnabledFor(logging.INFO):
        print(line, file=sys.stderr, flush=True)


def _one_line(value: Any) -> str:
    formatter: Any = {"float_kind": "{:.6g}".format}
    text = np.array2string(np.asarray(value), separator=", ", threshold=6, formatter=formatter)
    return " ".join(text.split())


class TensorLogger(TriggeredHook):
    """Logs `tensors`, a dict from tags to tensors or their names, whenever `trigger` fires.

    `formatter` turns the dict from tags to values into the line. The default gives the step, the
    time since the last line, and the values.
    """

    def __init__(
        self,
        tensors: Mapping[str, Any],
        trigger: HookTrigger = StepHookTrigger(1),  # noqa: B008 (it is immutable)
        trigger_at_end: bool = True,
        formatter: Callable[[dict[str, Any]], str] | None = None,
    ) -> None:
        super().__init__(trigger, trigger_at_end)
        if not isinstance(tensors, Mapping):
            raise InvalidArgumentError(
                f"TensorLogger takes a dict such as {{'loss': loss}}, not {tensors!r}."
            )
        self.tensors, self.formatter = dict(tensors), formatter

    def begin(self, graph: Graph) -> None:
        self.fetches = {tag: requests.find(graph, item) for tag, item in self.tensors.items()}

    def on_trigger(
        self, step: int, elapsed: Elapsed, run_result: SessionRunResult, session: Session
    ) -> None:
        if self.formatter:
            log(self.formatter(run_result.values))
            return
        since = "    N/A    " if elapsed is None else f"{elapsed[0]:9.3f} s"
        values = ", ".join(f"{tag} = {_one_line(v)}" for tag, v in run_result.values.items())
        log(f"step {step} ({since}) {values}")

    def __getstate__(self) -> dict[str, Any]:
        """Tensors travel as their names, to be found in the graph that is built elsewhere."""
        names = {tag: x.name if isinstance(x, Node) else x for tag, x in self.tensors.items()}
        return vars(self) | {"tensors": names, "fetches": None}
