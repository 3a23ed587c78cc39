"""The checkpoints of a folder that have the best values of a metric.

Each file carries its own value and its job's id. So the ranking is read from the folder, and
survives a crash, a resume and a rollback.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from pathlib import Path
from typing import NamedTuple

from numflow._files import explaining
from numflow.runtime.checkpoints import file_format
from numflow.runtime.checkpoints.file_format import SAVER
from numflow.runtime.checkpoints.snapshots import Snapshot

NAME = r"best-(-?[0-9]+)(?:\.[0-9]+)?\.safetensors"  # The step, and a number if that is taken.
_NOTE = "best"


class Ranked(NamedTuple):
    """One of the files. They sort from best to worst, and of two equal ones the earlier wins."""

    score: float  # The metric's value, negated if higher is better.
    step: int
    path: Path


class BestFiles:
    """The `keep` files in `folder` that have the best values of `monitor` in the job `owner`.

    Attributes:
        ranking: Those files, best first.
    """

    def __init__(self, folder: Path, owner: str, monitor: str, mode: str, keep: int) -> None:
        self.folder, self.owner, self._keep = folder, owner, keep
        self._metric, self._sign = {"monitor": monitor, "mode": mode}, 1 if mode == "min" else -1
        with explaining(f"list {folder}"):
            self.ranking = sorted(filter(None, map(self._read, folder.iterdir())))

    def place_for(self, value: float, step: int) -> Ranked | None:
        """The entry for a new file, or `None` if it is not among the best or is there already."""
        self.ranking = [entry for entry in self.ranking if entry.path.exists()]
        key = self._sign * value, step
        known = [entry[:2] for entry in self.ranking]
        if not math.isfinite(value) or key in known or sum(x < key for x in known) >= self._keep:
            return None
        numbers = itertools.chain([""], (f".{n}" for n in itertools.count(2)))
        paths = (self.folder / f"best-{step:08}{number}.safetensors" for number in numbers)
        return Ranked(*key, next(path for path in paths if not os.path.lexists(path)))

    def write(self, entry: Ranked, snapshot: Snapshot) -> None:
        """Writes the file of `entry`, and then removes the files that are no longer the best."""
        own = {SAVER: self.owner, _NOTE: self._metric | {"value": self.value_of(entry)}}
        like = self.ranking[0].path if self.ranking else None
        snapshot.write(entry.path, notes=own, like=like)
        self.ranking = sorted({*self.ranking, entry})
        with explaining(f"tidy {self.folder}"):
            while len(self.ranking) > self._keep:
                if self._read((worst := self.ranking.pop()).path) == worst:  # It is still ours.
                    worst.path.unlink(missing_ok=True)

    def value_of(self, entry: Ranked) -> float:
        """The metric's value for `entry`."""
        return self._sign * entry.score

    def _read(self, path: Path) -> Ranked | None:
        """The entry of the file at `path`, if this job wrote it for this metric."""
        if not (match := re.fullmatch(NAME, path.name)) or not os.access(path, os.R_OK):
            return None
        notes = file_format.header(path).notes
        if notes.get(SAVER) != self.owner or not isinstance(note := notes.get(_NOTE), dict):
            return None
        value = note.pop("value", None)
        is_own = note == self._metric and isinstance(value, float)
        return Ranked(self._sign * value, int(match[1]), path) if is_own else None
