"""Replacing and locking files, and reporting what the file system refuses."""

import contextlib
import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from numflow import _system
from numflow.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)

AnyPath = str | os.PathLike[str]

DRAFT_SUFFIX = ".part"
_STEM = 48  # How much of a file's name goes into the name of its draft, which must not be too long.


@contextlib.contextmanager
def explaining(action: str) -> Iterator[None]:
    """Turns an `OSError` in the block into numflow's error "Cannot <action>: <reason>."

    A full disk or quota gives `ResourceExhaustedError`, a missing file `NotFoundError`, and
    anything else `FailedPreconditionError`.
    """
    try:
        yield
    except OSError as error:
        message = f"Cannot {action}: {error.strerror or error}."
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise ResourceExhaustedError(message) from error
        if isinstance(error, FileNotFoundError):
            raise NotFoundError(message) from error
        raise FailedPreconditionError(message) from error


def refuse_input(path: AnyPath, inputs: Iterable[AnyPath]) -> None:
    """Raises if `path` is the same file as one of `inputs`, under any name or link."""
    for source in inputs:
        with contextlib.suppress(OSError):  # One of the two does not exist.
            if os.path.isfile(path) and os.path.samefile(path, source):
                raise FailedPreconditionError(
                    f"Will not replace {path}: it is the input {source}. Use another path."
                )


def write(path: AnyPath, content: bytes, *, inputs: Iterable[AnyPath] = ()) -> None:
    """Replaces the file at `path` with `content`, as `writing` does."""
    with writing(path, "b", inputs=inputs) as file:
        file.write(content)


@contextlib.contextmanager
def writing(
    path: AnyPath,
    mode: str,
    *,
    inputs: Iterable[AnyPath] = (),
    like: AnyPath | None = None,
    **options: Any,
) -> Iterator[IO[Any]]:
    """Opens a draft that replaces the file at `path` once it is whole and on the disk.

    If the block fails, the old file stays. The new file has the old one's permissions, and a
    symbolic link is followed. A pipe or a device is written directly.

    Args:
        mode: "b" for bytes or "t" for text.
        inputs: The files that the caller reads. Replacing one is a `FailedPreconditionError`.
        like: The file whose permissions the new one takes if there is no file at `path`.
        options: For `open`, such as `encoding`.
    """
    if mode not in ("b", "t"):
        raise InvalidArgumentError(f"mode must be 'b' or 't', not {mode!r}.")
    path = Path(path)
    refuse_input(path, inputs)
    # Standard output may be a regular file that must be appended to: a log, after `>>`.
    if _system.names_open_file(path) or (path.exists() and not path.is_file()):
        with path.open(f"a{mode}", **options) as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:_STEM]}.{secrets.token_hex(4)}{DRAFT_SUFFIX}")
    old = next((x for x in (path, like) if x is not None and os.path.exists(x)), None)

    def create(name: str, flags: int) -> int:
        # Private from the start: whoever opens a file keeps their access after a chmod.
        return os.open(name, flags, 0o666 if old is None else 0o600)

    try:
        with open(draft, f"x{mode}", opener=create, **options) as file:
            yield file
            file.flush()
            if old is not None:
                _system.copy_permissions(old, file.fileno())
            _system.sync_file(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _system.sync_folder(path.parent)


@contextlib.contextmanager
def locking(path: AnyPath, busy: str) -> Iterator[None]:
    """Holds the exclusive lock on an existing file or folder, until the block or process ends.

    If someone else holds the lock, raises `FailedPreconditionError(busy)`. On a file system that
    has no locks, the block runs without one.
    """
    with _system.try_lock(path) as is_mine:
        if not is_mine:
            raise FailedPreconditionError(busy)
        yield
