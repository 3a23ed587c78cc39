"""Upgrading the contents of older checkpoints, in memory, to the current format version.

`STEPS[n]` lists the functions that together turn version `n` into version `n + 1`. They run in
order when a checkpoint is resumed, and change the `Stored` contents in place.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from numflow._memory import Array
from numflow.graph.graph import Graph
from numflow.ops import state
from numflow.runtime import job


class Stored(NamedTuple):
    """A checkpoint's contents, the file that they came from, and the graph that will take them."""

    arrays: dict[str, Array]
    notes: dict[str, Any]
    path: Path
    graph: Graph


def _name_the_job(stored: Stored) -> None:
    """Derives an id that is the same for all of a job's checkpoints in one folder."""
    seed = int(stored.arrays["numflow/seed"])
    name = job.digest([str(stored.path.resolve().parent), seed])
    stored.notes["parts"][job.PART] = {"id": name, "predates_ids": True, "given_seed": seed}


def _untrain_metrics_counters(stored: Stored) -> None:
    """Version 1 lists a counter that only metrics depend on among those of training.

    Such a counter keeps its position if the graph is the one that was saved. In another graph, the
    same name may have been the training data's.
    """
    graph = stored.graph
    if all(name in graph or name.startswith("numflow/") for name in stored.arrays):
        measured = {x.inputs[0].name for x in state.measured_draws(graph) - graph._trained}
        stored.notes["trained_counters"] = sorted({*stored.notes["trained_counters"]} - measured)


STEPS: dict[int, list[Callable[[Stored], None]]] = {
    1: [
        _name_the_job,
        _untrain_metrics_counters,
    ],
}


def upgrade(stored: Stored, version: int) -> None:
    for older in range(version, max(STEPS) + 1):
        for step in STEPS[older]:
            step(stored)
