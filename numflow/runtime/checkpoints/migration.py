"""Upgrading the contents of older checkpoints, in memory, to the current format version.

`STEPS[n]` lists the functions that together turn version `n` into version `n + 1`. They run in
order when a checkpoint is resumed, and change the `StoredCheckpoint` in place.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numflow._memory import Array
from numflow.declarations.training import Trained
from numflow.graph.core import Graph, contents
from numflow.graph.variables import initial_value
from numflow.ops.stateful import hashing, state
from numflow.runtime.checkpoints import job, training_data


class StoredCheckpoint(NamedTuple):
    """A checkpoint's contents, the file that they came from, and the graph that will take them."""

    arrays: dict[str, Array]
    notes: dict[str, Any]
    path: Path
    graph: Graph


def _name_the_job(stored: StoredCheckpoint) -> None:
    """Derives an id that is the same for all of a job's checkpoints in one folder."""
    seed = int(stored.arrays["numflow/seed"])
    name = training_data.digest([str(stored.path.resolve().parent), seed])
    stored.notes["parts"][job.PART] = {"id": name, "predates_ids": True, "given_seed": seed}


def _untrain_metrics_counters(stored: StoredCheckpoint) -> None:
    """Takes the counters that only metrics depend on out of version 1's list of trained ones.

    Such a counter keeps its position if the graph is the one that was saved. In another graph, the
    same name may have been the training data's.
    """
    graph = stored.graph
    if all(name in graph or name.startswith("numflow/") for name in stored.arrays):
        measured = {x.inputs[0].name for x in state.measured_draws(graph) - Trained.of(graph).nodes}
        stored.notes["trained_counters"] = sorted({*stored.notes["trained_counters"]} - measured)


def _list_the_weights(stored: StoredCheckpoint) -> None:
    """Tells the model's variables from those of optimizers and metrics by their names."""
    names = [x for x in stored.arrays if not x.startswith("numflow/") and x != "global_step"]
    # The scalars that mark the path of a rule, of `Accumulate` and of a metric.
    markers = "/lr_scale", "/count", "/totals"
    scalars = {x for x in names if stored.arrays[x].dtype.itemsize == 8 and x.endswith(markers)}
    paths = tuple(
        f"{path}/"
        for path, _, role in (name.rpartition("/") for name in scalars)
        if role != "count" or f"{path}/weight" in stored.arrays
    )
    stored.notes["weights"] = [name for name in names if not name.startswith(paths)]


def _describe_the_data(stored: StoredCheckpoint) -> None:
    """Describes the graph's data as the checkpoint's, since version 1 has no description."""
    arrays, graph, name = stored.arrays, stored.graph, training_data.slot_name
    trained, found = set(stored.notes["trained_counters"]), training_data.describe(graph, {})
    now = {draw.inputs[0].name for draw in Trained.of(graph).draws}
    # Training data has a new name if another dataset has been added ahead of it.
    new = [x.path for x in found if x.path and x.trains and name(x.path) not in trained]
    old = [counter.removeprefix(name("")) for counter in sorted(trained - now)]
    renamed = dict(zip(new, old, strict=True)) if len(new) == len(old) else {}
    stored.notes["data"] = data = [x._asdict() for x in found if x.path is None]
    for source in found:
        if source.path is None or name(path := renamed.get(source.path, source.path)) not in arrays:
            continue
        if (name(path) in trained) == (name(source.path) in now):
            data.append(source._replace(path=path)._asdict())
            slots = {"key": hashing.path_key(path), "shift": 0, "shifted_epoch": 0}
            arrays |= {name(path, role): np.array(x, np.int64) for role, x in slots.items()}


def _count_updates_by_variable(stored: StoredCheckpoint) -> None:
    """Copies version 1's single count for each Adam to every variable that Adam has moments for."""
    arrays = stored.arrays
    for path in [name.removesuffix("step") for name in arrays if name.endswith("/step")]:
        moments = (name.removesuffix("/m") for name in arrays if name.endswith("/m"))
        own = [x for x in moments if x.startswith(path) and x.removeprefix(path) in arrays]
        if own := [x for x in own if f"{x}/v" in arrays]:
            arrays |= dict.fromkeys((f"{x}/step" for x in own), arrays.pop(f"{path}step"))


def _total_means_by_term(stored: StoredCheckpoint) -> None:
    """Gives version 1's single sum for a `Mean` to the first term, and its weight to all terms."""
    for totals in stored.graph.variables:
        old = stored.arrays.get(totals.name)
        if isinstance(totals, state.Totals) and old is not None and old.shape == (2,):
            more = np.tile([0.0, old[1]], (totals.shape[0] or 2) // 2 - 1)
            stored.arrays[totals.name] = np.concatenate([old, more])


def _give_auc_its_edges(stored: StoredCheckpoint) -> None:
    """Adds an AUC's initial bin edges, which are the fixed edges that version 1 counted with."""
    for variable in contents(stored.graph).state:
        path, _, role = variable.name.rpartition("/")
        is_new = isinstance(variable, state.Totals) and role in ("edges", "rebinned")
        if is_new and f"{path}/totals" in stored.arrays:
            stored.arrays[variable.name] = np.asarray(initial_value(variable))


def _hold_gradients_by_term(stored: StoredCheckpoint) -> None:
    """Adds empty `Accumulate` windows for a loss's further terms; version 1 has only one mean."""
    for variable in contents(stored.graph).bookkeeping:
        if re.search(r"/term_\d+/[a-z]+$", variable.name):
            zeros = np.zeros([size or 0 for size in variable.shape], variable.dtype)
            stored.arrays.setdefault(variable.name, zeros)


STEPS: dict[int, list[Callable[[StoredCheckpoint], None]]] = {
    1: [
        _name_the_job,
        _untrain_metrics_counters,
        _list_the_weights,
        _describe_the_data,
        _give_auc_its_edges,
        _count_updates_by_variable,
        _total_means_by_term,
        _hold_gradients_by_term,
    ],
}


def upgrade(stored: StoredCheckpoint, version: int) -> None:
    """Upgrades `stored`, which is of format `version`, in place."""
    for older in range(version, max(STEPS) + 1):
        for step in STEPS[older]:
            step(stored)
