"""`numflow train --workers`."""

from __future__ import annotations

from argparse import Namespace
from typing import Any

from rich.console import Console

import numflow as nf
from numflow.cli import progress
from numflow.tabular import network
from numflow.tabular.examples import Examples


class _Start(nf.hooks.Hook):
    """Notes the step at which the run began, which a recovery does not change."""

    step: int | None = None

    def __init__(self, console: Console, steps_per_epoch: int) -> None:
        self._console, self._steps_per_epoch = console, steps_per_epoch

    def after_session_creation(self, session: nf.Session) -> None:
        step = int(session.get(session.graph.global_step))
        if step or self.step is not None:
            epoch = step / self._steps_per_epoch
            self._console.print(f"Resuming at epoch {epoch:g}.", highlight=False)
        self.step = step if self.step is None else self.step


def fit(
    options: Namespace,
    recipe: network.Recipe,
    examples: Examples,
    training: network.Training,
    hooks: list[Any],
    console: Console,
) -> int:
    """Returns how many steps it did. `training` is worker 0's graph, which `hooks` refer to."""
    if options.workers > (rows := len(examples.training["target"])):
        raise nf.errors.InvalidArgumentError(
            f"--workers is {options.workers:,}, but only {rows:,} can each have a training row."
        )
    chiefs = [training.train]

    def build(index: int, workers: int) -> nf.Operation:
        return chiefs.pop() if chiefs else network.build(recipe, examples, index, workers).train

    for hook in hooks:
        if isinstance(hook, progress.Bar):  # Each firing fetches the variables from the servers.
            hook.trigger = nf.hooks.TimeHookTrigger(1)
    start = _Start(console, training.steps_per_epoch)
    with nf.distributed.train(
        build,
        options.workers,
        backup_workers=options.backup_workers,
        hooks=[start, *hooks],
        address=options.address,
        device=options.device,
        threads=options.threads or 1,
    ) as session:
        return int(session.get(training.graph.global_step)) - (start.step or 0)
