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


STEPS: dict[int, list[Callable[[Stored], None]]] = {
    1: [
        _name_the_job,
    ],
}


def upgrade(stored: Stored, version: int) -> None:
    for older in range(version, max(STEPS) + 1):
        for step in STEPS[older]:
            step(stored)
