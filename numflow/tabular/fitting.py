"""The fitting loop, which every model of this package is trained by.

Models differ in their graph and in their hooks, which record metrics and decide when to stop.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from numflow import distributed
from numflow.graph.core import Operation
from numflow.hooks import Hook
from numflow.hooks.dispatch.monitored import MonitoredSession
from numflow.runtime.session import Session
from numflow.tabular.settings import Hardware


def fit(
    train: Operation,
    hooks: Sequence[Any],
    hardware: Hardware,
    *,
    plugins: bool = True,
    build_worker: Callable[[int, int], Operation] | None = None,
) -> int:
    """Runs the op `train` until one of `hooks` stops it. Returns the number of steps trained.

    Args:
        plugins: Whether installed plugins join the hooks.
        build_worker: Needed if `hardware` has workers. Given a worker's index and their number,
            it builds that worker's training op in a new graph. `train` is worker 0's.
    """
    if not hardware.workers:
        with MonitoredSession(
            train.graph, hooks, plugins=plugins, device=hardware.device, threads=hardware.threads
        ) as session:
            steps = session.loop(train)
        return steps
    assert build_worker is not None
    unclaimed, first = [train], _FirstStep()

    def build(index: int, workers: int) -> Operation:
        # The first call is for the chief, whose graph must be the one that the hooks refer to.
        return unclaimed.pop() if unclaimed else build_worker(index, workers)

    with distributed.train(
        build,
        hardware.workers,
        backup_workers=hardware.backup_workers,
        hooks=[first, *hooks],
        address=hardware.address,
        device=hardware.device,
        threads=hardware.threads or 1,
        plugins=plugins,
    ) as finished:
        return int(finished.get(train.graph.global_step)) - (first.step or 0)


class _FirstStep(Hook):
    """Records the global step at which training began. A later recovery does not change it."""

    step: int | None = None

    def after_session_creation(self, session: Session) -> None:
        if self.step is None:
            self.step = int(session.get(session.graph.global_step))
