"""The folder of histories, and which job each of its files belongs to."""

from __future__ import annotations

import itertools
import json
import re
from pathlib import Path

import numflow as nf
from numflow.errors import DataLossError

NO_JOB = ""  # The owner of a file that was written before jobs had ids.
_NAME = re.compile(r"history(\.\d+)?\.(csv|jsonl|png)")


class HistoryFolder:
    """A folder that holds the history files of one or more jobs, and an index of owners.

    The job that started last has the plain names, such as history.csv. Earlier jobs have numbered
    names, such as history.1.csv.
    """

    def __init__(self, path: Path) -> None:
        self.path, self._index = path, path / ".history.jobs"

    def find(self, job: str, suffix: str) -> Path | None:
        """The file of `job` that has `suffix`, if there is one."""
        owners = {f"history{suffix}": NO_JOB} | self._owners()
        paths = (self.path / name for name, owner in owners.items() if owner == job)
        return next((path for path in paths if path.suffix == suffix and path.exists()), None)

    def claim(self, job: str, suffix: str) -> Path:
        """Creates an empty file for `job` under the plain name, and returns its path.

        A file that has the name already moves to a numbered name, and lends the new file its
        permissions.
        """
        owners, plain = self._owners(), self.path / f"history{suffix}"
        aside = None
        if plain.exists():
            owner = owners.pop(plain.name, NO_JOB)
            # Prefer the number that the owner's other files already have.
            stems = [Path(name).stem for name in owners if owners[name] == owner]
            numbered = (f"history.{number}" for number in itertools.count(1))
            paths = (self.path / f"{stem}{suffix}" for stem in itertools.chain(stems, numbered))
            aside = next(path for path in paths if not path.exists())
            self._store(owners := owners | {aside.name: owner})
            plain.rename(aside)
        self._store(owners | {plain.name: job})
        with nf.files.writing(plain, "b", like=aside):
            return plain

    def assign(self, path: Path, job: str) -> None:
        """Records that the file at `path` belongs to `job`."""
        self._store(self._owners() | {path.name: job})

    def _owners(self) -> dict[str, str]:
        """The index: for each file's name, the id of the job that owns it."""
        if not self._index.exists():
            return {}
        try:
            owners = json.loads(self._index.read_bytes())
        except (ValueError, RecursionError):
            owners = None
        if not (isinstance(owners, dict) and all(map(_NAME.fullmatch, owners))):
            raise DataLossError(
                f"{self._index} is damaged. Remove it, and each job will start a new history."
            )
        return owners

    def _store(self, owners: dict[str, str]) -> None:
        with nf.files.writing(self._index, "t", encoding="utf-8") as file:
            json.dump(owners, file, indent=1)
