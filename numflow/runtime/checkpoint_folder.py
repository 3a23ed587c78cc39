"""A folder of checkpoints, one for each step that was saved."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from numflow import _files
from numflow._files import DRAFT_SUFFIX, explaining
from numflow.errors import DataLossError, FailedPreconditionError
from numflow.runtime.checkpoints import best, file_format
from numflow.runtime.checkpoints.file_format import SAVER, FileKind
from numflow.runtime.checkpoints.snapshots import Snapshot

_NAME = r"checkpoint-(-?[0-9]+)\.safetensors"
_NO_ID = ""  # The owner of a saver's file of format version 1.
T = TypeVar("T")


class Entry(NamedTuple):
    """A checkpoint in the folder. `owner` is the id of the job whose saver wrote it, if one did."""

    step: int
    path: Path
    owner: str | None


class Folder:
    """A folder of checkpoints. It is listed once, and the list follows the writer's changes."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock: contextlib.ExitStack | None = None
        self._entries: list[Entry] | None = None

    def file_for(self, step: int, digits: int = 8) -> Path:
        return self.path / f"checkpoint-{step:0{digits}}.safetensors"

    def entries(self) -> list[Entry]:
        """Lists the checkpoints, damaged ones too, oldest first, without other tools' files."""
        if self._entries is None:
            with explaining(f"list {self.path}"):
                matches = [(re.fullmatch(_NAME, file.name), file) for file in self.path.iterdir()]
            found = (self._entry(int(match[1]), file) for match, file in matches if match)
            self._entries = sorted(filter(None, found), key=_age)
        return self._entries

    def _entry(self, step: int, file: Path) -> Entry | None:
        """Returns the entry for `file`, or `None` if the file is not a checkpoint."""
        has_savers_name = file == self.file_for(step)
        try:
            kind, notes, version = file_format.header(file)
        except FailedPreconditionError:  # An unreadable file matters only if it is needed.
            return Entry(step, file, None)
        if kind is FileKind.CHECKPOINT:
            is_old_savers = version == "1" and has_savers_name
            return Entry(step, file, _NO_ID if is_old_savers else notes.get(SAVER))
        return Entry(step, file, None) if kind is FileKind.UNKNOWN and has_savers_name else None

    def newest(self, read: Callable[[Path], T]) -> tuple[Path, T] | None:
        """Reads the newest undamaged checkpoint. Returns `None` if the folder has no checkpoint."""
        damaged: dict[Path, str] = {}
        for _, file, _ in reversed(self.entries()):
            try:
                contents = read(file)
            except DataLossError as error:
                damaged[file] = str(error)
                continue
            for other, complaint in damaged.items():
                warnings.warn(f"{complaint} Using {file.name} in its place.", stacklevel=2)
                if self._lock is not None:  # Left in place, the file would count towards `keep`.
                    self._entries = None
                    _set_aside(other, "damaged")
            return file, contents
        if damaged:
            raise DataLossError(
                f"Every checkpoint in {self.path} is damaged. To start afresh, move them away."
                + "".join(f"\n  {complaint}" for complaint in damaged.values())
            )
        return None

    def claim(self) -> None:
        """Locks the folder for this writer. The system releases the lock if the process dies."""
        busy = (
            f"Another CheckpointSaver is writing to {self.path}. Close its session, or choose "
            "another folder."
        )
        with explaining(f"keep checkpoints in {self.path}"), contextlib.ExitStack() as stack:
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.W_OK):
                raise PermissionError("it is not writable")
            stack.enter_context(_files.locking(self.path, busy))
            for file in self.path.iterdir():
                if re.fullmatch(
                    rf"\.(?:{_NAME}|{best.NAME})\.\w+{re.escape(DRAFT_SUFFIX)}", file.name
                ):
                    file.unlink()
            self._lock = stack.pop_all()

    def forget(self) -> None:
        """Makes the next use list the folder again."""
        self._entries = None

    def add(self, snapshot: Snapshot, owner: str, tip: Path | None, fork: int) -> Path:
        """Writes the newest checkpoint, and sets aside the checkpoints of abandoned training.

        Those are the files after `fork`, the step to which the session went back, and the files of
        this step or later. `tip` is the file that the session's state comes from, which may be
        replaced.
        """
        step = snapshot["step"]
        with self._changing() as entries:
            at = bisect.bisect_left(entries, min(fork + 1, step), key=lambda entry: entry.step)
            later = [x for x in entries[at:] if x.path.exists()]
            own = [x.path for x in later if x.step == step and x.owner is not None]
            names = (self.file_for(step, digits) for digits in itertools.count(8))
            file = next(x for x in names if x in own or not os.path.lexists(x))
            like = entries[-1].path if entries else None
            with contextlib.ExitStack() as undo:
                if file in own and file != tip:
                    undo.callback(_put_back, like := _set_aside(file, "abandoned"), file)
                snapshot.write(file, notes={SAVER: owner}, like=like)
                undo.pop_all()
            for other in later:
                # A file saved by hand at this step stays: the saver's own takes precedence.
                if other.path != file and (other.step != step or other.owner is not None):
                    _set_aside(other.path, "abandoned")
            entries[at:] = [Entry(step, file, owner)]
            return file

    def prune(self, owner: str, predates_ids: bool, keep: int) -> None:
        """Removes all but the newest `keep` of the checkpoints that this job's saver wrote."""
        owners = {owner, _NO_ID} if predates_ids else {owner}
        with self._changing() as entries, explaining(f"tidy {self.path}"):
            if len(entries) <= keep:
                return
            own = [x for x in entries if x.owner in owners]
            for old in own[:-keep]:
                if self._entry(old.step, old.path) == old:  # Nobody has replaced it since.
                    old.path.unlink(missing_ok=True)
                entries.remove(old)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[list[Entry]]:
        """Yields the list to change. After a failure or Ctrl-C, the folder will be listed again."""
        entries, self._entries = self.entries(), None
        yield entries
        self._entries = entries

    def release(self) -> None:
        """Unlocks the folder."""
        if self._lock is not None:
            self._lock.close()
            self._lock = None


def _age(entry: Entry) -> tuple[int, bool, Path]:
    """The sort key of entries. Of two files of one step, the saver's counts as the newer."""
    return entry.step, entry.owner is not None, entry.path


def _set_aside(file: Path, suffix: str) -> Path:
    """Renames `file` to `<name>.<suffix>`, or to `<name>.2.<suffix>` and so on if that is taken."""
    names = (f"{file}.{n}.{suffix}" if n > 1 else f"{file}.{suffix}" for n in itertools.count(1))
    with explaining(f"rename {file}"):
        return file.rename(next(name for name in names if not os.path.lexists(name)))


def _put_back(aside: Path, file: Path) -> None:
    if not file.exists():
        aside.rename(file)
