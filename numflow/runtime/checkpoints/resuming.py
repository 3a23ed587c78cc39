"""Deciding whether a checkpoint is of the session's job, and how much of it the session takes."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numflow._memory import Array
from numflow.declarations.readers import datasets_in
from numflow.declarations.resources import Resources
from numflow.declarations.training import Trained
from numflow.declarations.training_ops import LOSS_SUMS
from numflow.errors import FailedPreconditionError
from numflow.graph.core import Graph, contents
from numflow.runtime.checkpoints import job, training_data
from numflow.runtime.checkpoints.training_data import DataDescription, slot_name
from numflow.runtime.engine import Engine

_RESOURCES, _WORKERS = "resources/", "workers"  # `_WORKERS` holds Ray's workers' positions.


def trained_counters(graph: Graph) -> set[str]:
    """Returns the names of the counters that training advances."""
    return {draw.inputs[0].name for draw in Trained.of(graph).draws}


def other_job_advice(path: Path, *, is_other_model: bool = False) -> str:
    """Returns the advice for a saver whose folder belongs to another job."""
    variables = "<those that both models have>" if is_other_model else "model.variables"
    return (
        "\n  To start afresh, give the saver another folder. To start from these weights, do that "
        f"and call session.restore({str(path.parent)!r}, variables={variables}) while the step "
        "is 0."
    )


def adapt(
    engine: Engine, path: Path, arrays: Mapping[str, Array], notes: dict[str, Any], same_job: bool
) -> tuple[dict[str, Array], dict[str, Any], set[str]]:
    """Adapts a checkpoint's arrays and notes to this session. Also names the slots to restore.

    Each dataset's state gets the name and the batch size that the dataset has now. If the training
    data is not the checkpoint's, then only variables and accumulators carry over.
    """
    graph, identity = engine.graph, job.identity_of(engine)
    then = [DataDescription(**x | {"shard": tuple(x["shard"])}) for x in notes["data"]]
    now = identity.sources()
    parts, seed = notes["parts"], contents(graph).seed_slot.name
    # Another number of workers cuts the same data into other shards.
    has_workers = _RESOURCES + _WORKERS in parts or _WORKERS in Resources.of(graph).by_path
    pairs = training_data.pair_up(then, now, any_shard=has_workers)
    difference = _other_data(graph, then, now, pairs)
    stored_seed, given_then = int(arrays[seed]), parts[job.PART]["given_seed"]
    if same_job and not difference and not identity.accepts_seed(stored_seed, given_then):
        difference = f"the seed {stored_seed}, not {identity.given_seed}"
    if same_job and difference:
        raise FailedPreconditionError(
            f"{path} is of another job: it was trained with {difference}." + other_job_advice(path)
        )
    paths = {x.path for x in (*then, *now) if x.path is not None}
    counters, streams = {slot_name(x) for x in paths}, {_RESOURCES + x for x in paths}
    kept = {name: part for name, part in parts.items() if name not in streams}
    if difference:
        others = kept.keys() - {_RESOURCES + _WORKERS}
        kept = {name: kept[name] for name in others if name.startswith(_RESOURCES)}
        return dict(arrays), notes | {"parts": kept, "cycle": None}, set()
    positions: dict[str, Array] = {}
    rows = {x.draw.attrs["path"]: len(x.source.shard) for x in datasets_in(graph)}
    for old, new in pairs:
        if old.path is not None and new.path is not None:
            positions |= training_data.position(old, new, arrays, rows[new.path])
            if _WORKERS in Resources.of(graph).by_path and new.trains:
                _require_workers_can_follow(path, old, new, positions)
            if _RESOURCES + old.path in parts:
                kept[_RESOURCES + new.path] = parts[_RESOURCES + old.path]
    # A random op that only evaluates must not get the counter of a training op of the same name.
    unfit = counters | (set(notes["trained_counters"]) - trained_counters(graph))
    random = {name for name in arrays if name.startswith(slot_name("")) and name not in unfit}
    sums = {name for name in arrays if name.startswith(LOSS_SUMS)}
    return {**arrays, **positions}, notes | {"parts": kept}, {seed, *random, *positions, *sums}


def without_positions(
    graph: Graph, notes: dict[str, Any], slots: set[str]
) -> tuple[dict[str, Any], set[str]]:
    """Takes the datasets' positions out of the notes and the slots that `adapt` returned."""
    paths = [x.draw.attrs["path"] for x in datasets_in(graph)]
    readers = {_RESOURCES + path for path in (*paths, _WORKERS)}
    parts = {name: part for name, part in notes["parts"].items() if name not in readers}
    positions = {slot_name(path, role) for path in paths for role in training_data.ROLES}
    return notes | {"parts": parts}, slots - positions


def _other_data(
    graph: Graph,
    then: list[DataDescription],
    now: list[DataDescription],
    pairs: list[tuple[DataDescription, DataDescription]],
) -> str | None:
    """Says how the training data differs; `None` if sources were at most only added or removed."""
    gone = [x for x in then if x.trains and all(x != old for old, _ in pairs)]
    added = [x for x in now if x.trains and all(x != new for _, new in pairs)]
    shares_none = not any(new.trains for _, new in pairs) and training_data.updates(graph)
    if not ((gone and added) or ((gone or added) and shares_none)):
        return None
    if gone and added and gone[0].has_rows_of(added[0]):
        return f"another shuffle or shard of {added[0].path!r}"
    return f"other data than that of {added[0].path!r}" if added and added[0].path else "other data"


def _require_workers_can_follow(
    path: Path, old: DataDescription, new: DataDescription, positions: Mapping[str, Array]
) -> None:
    """Refuses a new name or batch size, since Ray's workers are told only their batch counts."""
    is_rebatched = old.batch != new.batch and old.shard == new.shard
    if is_rebatched or old.path != new.path or positions.get(slot_name(str(new.path), "shift")):
        raise FailedPreconditionError(
            f"{path} was trained on {old.path!r} in batches of {old.batch}, and workers cannot go "
            f"on from the same rows with {new.path!r} in batches of {new.batch}. Keep the name and "
            "the batch size." + other_job_advice(path)
        )
