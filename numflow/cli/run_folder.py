"""The folder that holds one run."""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from numflow import _files
from numflow.errors import DataLossError, FailedPreconditionError, NonFiniteError, NotFoundError
from numflow.runtime.checkpoint_file import explaining

VERSION = 1
RUN, CHECKPOINTS, MODEL, CURVES = "run.json", "checkpoints", "model", "curves.png"


def stored_run(folder: Path) -> dict[str, Any] | None:
    """What `folder` says of its run, or `None` if it is free. Any other folder is refused."""
    with explaining(f"use {folder} as --out"):
        if not (folder / RUN).exists():
            files = folder.iterdir() if folder.exists() else ()
            if any(not file.name.startswith((f".{RUN}.", ".DS_Store")) for file in files):
                raise FailedPreconditionError(
                    f"{folder} holds files that are not a run; give --out a new or empty folder."
                )
            return None
        content = (folder / RUN).read_bytes()
    try:
        run: dict[str, Any] = json.loads(content)
        if run["numflow_run"] > VERSION:
            raise FailedPreconditionError(f"{folder} is from a later numflow; upgrade this one.")
        return run | {"options": dict(run["options"]), "data": run["data"]}
    except (ValueError, KeyError, TypeError, RecursionError):
        raise DataLossError(
            f"{folder / RUN} is not numflow's; give --out another folder."
        ) from None


@contextlib.contextmanager
def claim(folder: Path, options: dict[str, Any], target: str, data: str) -> Iterator[None]:
    """Becomes the one writer of a folder that is free, or that holds this very run."""
    with contextlib.ExitStack() as stack:
        with explaining(f"use {folder} as --out"):
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FailedPreconditionError(
                    f"Another process is training in {folder}; wait, or give --out another folder."
                ) from None
            run = {"numflow_run": VERSION, "options": {"target": target} | options, "data": data}
            if (old := stored_run(folder)) and (difference := _difference(old, run)):
                has_begun = any((folder / CHECKPOINTS).glob("*")) and not old.get("diverged")
                if has_begun or (folder / MODEL).exists():
                    raise FailedPreconditionError(
                        f"{folder} holds a different run, {difference}; give --out another folder, "
                        "or delete this one."
                    )
                shutil.rmtree(folder / CHECKPOINTS, ignore_errors=True)
            _write(folder, run)
        try:
            yield
        except NonFiniteError:  # So that the next attempt, with other options, is let in.
            with contextlib.suppress(OSError):
                _write(folder, run | {"diverged": True})
            raise


def _write(folder: Path, run: dict[str, Any]) -> None:
    _files.write(folder / RUN, f"{json.dumps(run, indent=2)}\n".encode())


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    for name, value in new["options"].items():
        if (before := old["options"].get(name, value)) != value:
            return f"whose {name.replace('_', ' ')} is {before!r} and not {value!r}"
    return None if old["data"] == new["data"] else "of other data or columns"


def model_in(path: Path) -> Path:
    """The model of the run at `path`, which may also be a model's own file."""
    with explaining(f"read {path}"):
        if path.is_file():
            return path
        if (path / MODEL).exists():
            return path / MODEL
        if (path / RUN).exists():
            raise NotFoundError(f"{path} has no model yet; run its `numflow train` to the end.")
    raise NotFoundError(f"{path} is not a run; give the folder that was `numflow train`'s --out.")
