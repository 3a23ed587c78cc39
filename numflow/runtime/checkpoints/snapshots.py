"""Snapshots: checkpoints that stay in memory, for rolling a session back.

A snapshot is made of strings, numbers and arrays, so that a hook can keep one in its own state.
"""

from __future__ import annotations

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.declarations.readers import Readers
from numflow.declarations.training import Trained
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, contents
from numflow.ops.stateful.state import Totals, only_measures
from numflow.runtime.checkpoints import file_format
from numflow.runtime.checkpoints.file_format import VERSION, Contents, as_path

_KEYS = {"step", "version", "notes", "arrays"}
_COUNTERS = "numflow/counters/"
_NO_PATH = Path("<snapshot>")  # It stands for the file in messages.


class Snapshot(dict[str, Any]):
    """A checkpoint in memory. `Session.snapshot` and `Snapshot.read` make one.

    It is a dict of the global "step", the format's "version", the "notes" as JSON text, and the
    "arrays" by name. Each variable's array has the variable's name.

    Attributes:
        path: The file that it was read from, or `None`.
    """

    path: Path | None = None

    def __init__(self, items: Mapping[str, Any]) -> None:
        super().__init__(items)

    @staticmethod
    def read(path: str | os.PathLike[str]) -> Snapshot:
        """Reads a checkpoint file. Raises `DataLossError` if the file is damaged."""
        arrays, notes, version = file_format.read(file := as_path(path))
        if notes is None or "global_step" not in arrays:
            raise InvalidArgumentError(f"{file} holds weights or a model, and is not a checkpoint.")
        snapshot = _make(dict(arrays), notes, version)
        snapshot.path = file
        return snapshot

    def write(
        self,
        path: str | os.PathLike[str],
        *,
        notes: Mapping[str, Any] | None = None,
        like: Path | None = None,
    ) -> None:
        """Writes a checkpoint file. It replaces whatever is at `path`, once the new file is whole.

        `notes` are further items for the file's JSON notes. `like` is as for `nf.files.writing`.
        """
        if self["version"] != VERSION:
            raise InvalidArgumentError(
                f"This snapshot has format version {self['version']}, which is no longer written. "
                "Restore it, and take a new one."
            )
        whole = json.loads(self["notes"]) | dict(notes or {})
        file_format.write(as_path(path), self["arrays"], whole, like=like)

    def fingerprint(self, graph: Graph) -> int:
        """A hash of the state of training in a snapshot of `graph`. Evaluating leaves it alone."""
        notes, state = json.loads(self["notes"]), contents(graph).state
        idle = {v.name for v in state if isinstance(v, Totals) and only_measures(v)}
        draws = Readers.of(graph).draws - Trained.of(graph).nodes
        streams = {f"resources/{draw.attrs['path']}" for draw in draws}
        parts = {name: part for name, part in notes["parts"].items() if name not in streams}
        total = zlib.crc32(json.dumps([notes["cycle"], parts]).encode())
        for name, array in sorted(self["arrays"].items()):
            is_idle_counter = name.startswith(_COUNTERS) and name not in notes["trained_counters"]
            if not is_idle_counter and name not in idle:
                total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
        return total


def from_state(graph: Graph, arrays: Mapping[str, Array], notes: dict[str, Any]) -> Snapshot:
    """Returns the snapshot of what `transfer.gather` has collected."""
    return _make(_unshared(graph, arrays), notes, VERSION)


def as_file(graph: Graph, snapshot: Mapping[str, Any]) -> tuple[Path, Contents]:
    """Returns a snapshot as `transfer.find` returns a file."""
    if snapshot.keys() != _KEYS or snapshot["version"] > VERSION:
        raise InvalidArgumentError(
            "restore takes a path, or what session.snapshot() of this numflow or an earlier one "
            "returned. To give variables their values from a dict, use session.set."
        )
    arrays, notes = _unshared(graph, snapshot["arrays"]), json.loads(snapshot["notes"])
    return getattr(snapshot, "path", None) or _NO_PATH, Contents(arrays, notes, snapshot["version"])


def _make(arrays: dict[str, Array], notes: dict[str, Any], version: int | None) -> Snapshot:
    step = int(arrays["global_step"])
    return Snapshot(
        {"step": step, "version": version, "notes": json.dumps(notes), "arrays": arrays}
    )


def _unshared(graph: Graph, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Copies the arrays that hooks hold, and may change. A session copies variables anyway."""
    return {name: array if name in graph else array.copy() for name, array in arrays.items()}
