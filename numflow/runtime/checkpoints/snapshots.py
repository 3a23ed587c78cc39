"""Snapshots: checkpoints that stay in memory, for rolling a session back.

A snapshot is made of strings, numbers and arrays, so that a hook can keep one in its own state.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph
from numflow.runtime.checkpoints import transfer
from numflow.runtime.checkpoints.file_format import VERSION, Contents
from numflow.runtime.engine import Engine

_PATH = Path("<snapshot>")  # It stands for the file in messages.


class Snapshot(TypedDict):
    """The global step, and a checkpoint's format version, JSON notes and arrays."""

    step: int
    version: int
    notes: str
    arrays: dict[str, Array]


def take(engine: Engine, without: object) -> Snapshot:
    """Copies the session's state, except that of the hook `without`."""
    arrays, notes = transfer.gather(engine, without)
    return {
        "step": engine.step,
        "version": VERSION,
        "notes": json.dumps(notes),
        "arrays": _unshared(engine.graph, arrays),
    }


def read(graph: Graph, snapshot: Mapping[str, Any]) -> tuple[Path, Contents]:
    """Returns a snapshot as `transfer.find` returns a file."""
    if snapshot.keys() != Snapshot.__required_keys__ or snapshot["version"] > VERSION:
        raise InvalidArgumentError(
            "restore takes a path, or what session.snapshot() of this numflow or an earlier one "
            "returned. To give variables their values from a dict, use session.set."
        )
    arrays = _unshared(graph, snapshot["arrays"])
    return _PATH, Contents(arrays, json.loads(snapshot["notes"]), snapshot["version"])


def _unshared(graph: Graph, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Copies the arrays that hooks hold, and may change. A session copies variables anyway."""
    return {name: array if name in graph else array.copy() for name, array in arrays.items()}
