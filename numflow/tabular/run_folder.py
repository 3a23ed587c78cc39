"""The run folder: run.json, the checkpoints, the trained model and the plot of its curves.

run.json holds the format's version, the options, a hash of the encoded data, and the preprocessing.
The options and the hash identify the run. A run of version 1 lacks the preprocessing until it is
resumed.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import shutil
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from numflow import _files
from numflow._files import explaining
from numflow.errors import DataLossError, FailedPreconditionError, NonFiniteError, NotFoundError
from numflow.tabular.formats.table import VERSION

RUN, CHECKPOINTS, MODEL, CURVES = "run.json", "checkpoints", "model", "curves.png"


def stored_run(folder: Path) -> dict[str, Any] | None:
    """Reads run.json. Returns `None` for a new or empty folder, and refuses any other folder."""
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


def version_for(folder: Path) -> int:
    """Returns the format version to train with in `folder`. A run that has begun keeps its own."""
    old = stored_run(folder)
    return int(old["numflow_run"]) if old and _has_begun(folder, old) else VERSION


def _has_begun(folder: Path, run: dict[str, Any]) -> bool:
    """Whether the folder holds work to keep: a model, or checkpoints that did not diverge."""
    has_checkpoint = any((folder / CHECKPOINTS).glob("*")) and not run.get("diverged")
    return has_checkpoint or (folder / MODEL).exists()


@contextlib.contextmanager
def claim(
    folder: Path,
    options: dict[str, Any],
    data: str,
    preprocessing: dict[str, Any],
    changeable: Collection[str] = (),
) -> Iterator[dict[str, Any]]:
    """Locks a folder that is empty or that holds this same run, and writes its run.json.

    `data` is the hash of the examples. The options named in `changeable` may differ from the
    stored ones. The block is given the stored values of those that do, and the new values are
    recorded once it has succeeded. If training diverges with the new values, the run gets back the
    checkpoints that it had.
    """
    with contextlib.ExitStack() as stack:
        with explaining(f"use {folder} as --out"):
            folder.mkdir(parents=True, exist_ok=True)
            busy = f"Another process is training in {folder}; wait, or give --out another folder."
            stack.enter_context(_files.locking(folder, busy))
            run = {
                "numflow_run": version_for(folder),
                "options": options,
                "data": data,
                "preprocessing": preprocessing,
            }
            old, earlier = stored_run(folder), {}
            if old and _has_begun(folder, old):
                stored = old["options"].items()
                earlier = {k: v for k, v in stored if k in changeable and v != options[k]}
            run["options"] = options | earlier
            if old and (difference := _difference(old, run)):
                if _has_begun(folder, old):
                    raise FailedPreconditionError(
                        f"{folder} holds a different run, {difference}; give --out another folder, "
                        "or delete this one."
                    )
                _set_aside(folder / CHECKPOINTS)
            _write(folder, run)
            if earlier:
                stack.enter_context(_undoing_divergence(folder / CHECKPOINTS))
        try:
            yield earlier
        except NonFiniteError:  # Mark the run, so that an attempt with other options is let in.
            with contextlib.suppress(OSError):
                _write(folder, run if earlier else run | {"diverged": True})
            raise
        if earlier:
            with explaining(f"write {folder / RUN}"):
                _write(folder, run | {"options": options})


@contextlib.contextmanager
def _undoing_divergence(checkpoints: Path) -> Iterator[None]:
    """Copies the checkpoints, and puts the copy back if training diverges in the block.

    Weights grow too large to train from well before they overflow, so the newest checkpoints of a
    diverged run are useless even though they are finite.
    """
    checkpoints.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f"{CHECKPOINTS}.", dir=checkpoints.parent) as spare:
        copy = shutil.copytree(checkpoints, Path(spare) / CHECKPOINTS)
        try:
            yield
        except NonFiniteError:
            with explaining(f"put back {checkpoints}"):
                _set_aside(checkpoints)
                copy.replace(checkpoints)
            raise


def _set_aside(checkpoints: Path) -> None:
    """Renames a folder of checkpoints that are no longer wanted, so that nothing is deleted."""
    if any(checkpoints.glob("*")):
        names = (checkpoints.with_name(f"{CHECKPOINTS}.{i}.abandoned") for i in itertools.count(1))
        checkpoints.rename(next(name for name in names if not name.exists()))


def _write(folder: Path, run: dict[str, Any]) -> None:
    _files.write(folder / RUN, f"{json.dumps(run, indent=2)}\n".encode())


def _difference(old: dict[str, Any], new: dict[str, Any]) -> str | None:
    """Describes the first difference between two runs as a clause, or returns `None`."""
    for name, value in new["options"].items():
        if (before := old["options"].get(name, value)) != value:
            return f"whose {name.replace('_', ' ')} is {before!r} and not {value!r}"
    return None if old["data"] == new["data"] else "of other data or columns"


def owner_of(path: Path) -> Path | None:
    """Returns the run folder in which `path` is, or would be, one of the run's own files."""
    for file in path.absolute(), path.resolve():
        if file.name in (RUN, MODEL, CURVES, CHECKPOINTS) and (file.parent / RUN).is_file():
            return file.parent
        if file.parent.name.split(".")[0] == CHECKPOINTS and (file.parent.parent / RUN).is_file():
            return file.parent.parent
    return None


def model_in(path: Path) -> Path:
    """Returns the model file of the run folder `path`, or `path` itself if that is a file."""
    with explaining(f"read {path}"):
        if path.is_file():
            return path
        if (path / MODEL).exists():
            return path / MODEL
        if (path / RUN).exists():
            raise NotFoundError(f"{path} has no model yet; run its `numflow train` to the end.")
    raise NotFoundError(f"{path} is not a run; give the folder that was `numflow train`'s --out.")
