"""A folder of checkpoints, one for each step that was saved."""

from __future__ import annotations

import fcntl
import os
import re
import warnings
from pathlib import Path

from numflow._files import DRAFT_SUFFIX
from numflow.errors import DataLossError, FailedPreconditionError
from numflow.runtime import checkpoint_file
from numflow.runtime.checkpoint_file import Contents, explaining

_NAME = r"checkpoint-(-?[0-9]+)\.safetensors"


class Folder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock: int | None = None

    def file_for(self, step: int) -> Path:
        return self.path / f"checkpoint-{step:08}.safetensors"

    def files(self) -> list[tuple[int, Path]]:
        """The checkpoints with their steps, the newest first."""
        with explaining(f"list {self.path}"):
            matches = [(re.fullmatch(_NAME, file.name), file) for file in self.path.iterdir()]
        return sorted(((int(match[1]), file) for match, file in matches if match), reverse=True)

    def newest(self) -> tuple[Path, Contents] | None:
        """The newest sound checkpoint, or `None` if the folder has none of any kind."""
        damaged: dict[Path, str] = {}
        for _, file in self.files():
            try:
                contents = checkpoint_file.read(file)
                if contents.notes is None:
                    raise DataLossError(f"{file} is damaged: it has no numflow metadata.")
            except DataLossError as error:
                damaged[file] = str(error)
                continue
            for other, complaint in damaged.items():
                warnings.warn(f"{complaint} Using {file.name} in its place.", stacklevel=2)
                if self._lock is not None:  # Or it would count as one of those to keep.
                    with explaining(f"rename {other}"):
                        other.replace(f"{other}.damaged")
            return file, contents
        if damaged:
            raise DataLossError(
                f"Every checkpoint in {self.path} is damaged. To start afresh, move them away."
                + "".join(f"\n  {complaint}" for complaint in damaged.values())
            )
        return None

    def claim(self) -> None:
        """Becomes the one writer. The system lets go of the lock if the process dies."""
        with explaining(f"keep checkpoints in {self.path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            if not os.access(self.path, os.W_OK):
                raise PermissionError("it is not writable")
            lock = os.open(self.path, os.O_RDONLY)
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                os.close(lock)
                raise FailedPreconditionError(
                    f"Another CheckpointSaver is writing to {self.path}. Close its session, or "
                    "choose another folder."
                ) from None
            self._lock = lock
            for file in self.path.iterdir():
                if re.fullmatch(rf"\.{_NAME}\.\w+{re.escape(DRAFT_SUFFIX)}", file.name):
                    file.unlink()

    def prune(self, step: int, keep: int | None) -> None:
        """Keeps the newest `keep` up to `step`. Later ones are of a course that was given up."""
        files = self.files()
        with explaining(f"tidy {self.path}"):
            for file in (file for number, file in files if number > step):
                file.replace(f"{file}.abandoned")
            for file in [file for number, file in files if number <= step][keep or len(files) :]:
                file.unlink(missing_ok=True)

    def release(self) -> None:
        if self._lock is not None:
            fcntl.flock(self._lock, fcntl.LOCK_UN)  # A forked child may have it open too.
            os.close(self._lock)
            self._lock = None
