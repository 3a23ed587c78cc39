"""The `Health` hook, which decides which updates to measure, and reports their figures."""

from __future__ import annotations

from collections import Counter
from typing import Any

import numflow as nf
from numflow.errors import InvalidArgumentError
from numflow_health._measure import LayerHealth, Probe, layer_of

_PATIENCE = 16  # How many steps a firing waits for the updates that take their turns in other runs.

_Task = tuple[object, frozenset[nf.Variable]]


class Health(nf.hooks.Hook):
    """Reports `gradient_norm/<layer>` and `update_ratio/<layer>` for each layer that is trained.

    A firing measures the update that brings the step to a multiple of `every`, and the next update
    of each other task. A task is an optimizer with one set of variables.

    Args:
        every: The number of steps between firings.
        log: Whether to log the figures too.
    """

    reports_metrics = defers_ctrl_c = True

    def __init__(self, *, every: int = 1000, log: bool = True) -> None:
        if not isinstance(log, bool):
            raise InvalidArgumentError(f"log must be True or False, not {log!r}.")
        try:
            self._trigger = nf.hooks.StepHookTrigger(every)
        except InvalidArgumentError:
            complaint = f"every must be a positive integer, not {every!r}."
            raise InvalidArgumentError(complaint) from None
        self.every, self.log = every, log
        self._reset()

    def _reset(self) -> None:
        self._updates: list[nf.optimizers.Update] = []  # Those of the graph, when last seen.
        self._tasks: dict[_Task, int] = {}  # Each task's number.
        self._shared: set[str] = set()  # The layers that several tasks train.
        # A task's number and a probe, by the id of an update, which the probe keeps alive.
        self._probes: dict[int, tuple[int, Probe]] = {}
        self._asked: list[tuple[int, Probe]] = []  # The tasks that the current run fetches for.
        self._waiting, self._gives_up_at = set[int](), 0

    def begin(self, graph: nf.Graph) -> None:
        self._reset()

    def next_due(self, step: int) -> int | float | None:
        if self._waiting and step < self._gives_up_at:
            return 0.0  # A deadline that has passed also shows the runs that leave the step alone.
        return self._trigger.next_due(step, None)

    def before_session_run(
        self, run_context: nf.hooks.SessionRunContext
    ) -> nf.hooks.SessionRunArgs | None:
        step, advance = run_context.step, run_context.max_advance
        may_fire = advance is None or step + advance >= self._trigger.next_due(step, None)
        self._find_tasks(run_context.session.graph)
        self._asked, fetches = [], list[Any]()
        for update in run_context.updates:
            if id(update) not in self._probes:
                task = self._tasks.setdefault(_task_of(update), len(self._tasks))
                self._probes[id(update)] = task, Probe(update)
            task, probe = self._probes[id(update)]
            if may_fire or task in self._waiting:
                self._asked.append((task, probe))
                fetches += probe.fetches
        return nf.hooks.SessionRunArgs(fetches) if fetches else None

    @nf.hookimpl(tryfirst=True)  # Another hook may change the weights.
    def after_session_run(
        self, run_context: nf.hooks.SessionRunContext, run_result: nf.hooks.SessionRunResult
    ) -> None:
        session, step = run_context.session, run_context.current_step
        if step >= self._trigger.next_due(run_context.step, None):
            self._waiting, self._gives_up_at = set(self._tasks.values()), step + _PATIENCE
        found: dict[str, LayerHealth] = {}
        values = run_result.values or []
        for task, probe in self._asked:
            own, values = values[: len(probe.fetches)], values[len(probe.fetches) :]
            if task in self._waiting and (layers := probe.measure(session, own)) is not None:
                self._waiting.remove(task)
                for layer, figures in layers.items():
                    found[f"{layer}/{task}" if layer in self._shared else layer] = figures
        if step >= self._gives_up_at:
            self._waiting = set()
        if found:
            self._report(session, step, found)

    def state_dict(self) -> dict[str, Any]:
        """The state for a checkpoint: the tasks that the last firing has yet to measure."""
        return {"waiting": sorted(self._waiting), "gives_up_at": self._gives_up_at}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Restores the state that `state_dict` returned."""
        self._waiting, self._gives_up_at = set(state["waiting"]), state["gives_up_at"]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_updates": [], "_tasks": {}, "_probes": {}, "_asked": []}

    def _find_tasks(self, graph: nf.Graph) -> None:
        """Numbers the graph's tasks, which change when it grows or a layer is frozen."""
        updates = [update for optimizer in graph.optimizers for update in optimizer.updates]
        if [*map(id, updates)] == [*map(id, self._updates)]:
            return
        tasks = dict.fromkeys(map(_task_of, updates))
        self._updates, self._tasks = updates, {task: i for i, task in enumerate(tasks)}
        kept = ((key, _task_of(x.update), x) for key, (_, x) in self._probes.items())
        self._probes = {key: (self._tasks[task], x) for key, task, x in kept if task in tasks}
        counts = Counter(layer for _, trained in tasks for layer in set(map(layer_of, trained)))
        self._shared = {layer for layer, count in counts.items() if count > 1}

    def _report(self, session: nf.Session, step: int, found: dict[str, LayerHealth]) -> None:
        if self.log:
            width = max(map(len, [*found, title := f"step {step}"]))
            rows = (
                f"{x:{width}}  {norm:13.4g}  {ratio:12.4g}" for x, (norm, ratio) in found.items()
            )
            nf.hooks.log("\n".join([f"{title:{width}}  gradient norm  update ratio", *rows]))
        norms = {f"gradient_norm/{layer}": x.gradient_norm for layer, x in found.items()}
        session.report(
            norms | {f"update_ratio/{layer}": x.update_ratio for layer, x in found.items()}
        )


def _task_of(update: nf.optimizers.Update) -> _Task:
    return update.optimizer, frozenset([w for _, w in update.gradients])
