"""Replacing and locking files, and reporting what the file system refuses."""

import contextlib
import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from numflow.errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)

AnyPath = str | os.PathLike[str]

DRAFT_SUFFIX = ".part"
_STEM = 48  # So many characters of any name fit in a draft's.
_ACL = "system.posix_acl_access"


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
    """`writing`, for content that is already in memory."""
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
        like: The file whose permissions it takes if there is none at `path`.
        options: For `open`, such as `encoding`.
    """
    if mode not in ("b", "t"):
        raise InvalidArgumentError(f"mode must be 'b' or 't', not {mode!r}.")
    path = Path(path)
    refuse_input(path, inputs)
    is_open = str(path).startswith(("/dev/std", "/dev/fd/"))  # It may be a log, after `>>`.
    if is_open or (path.exists() and not path.is_file()):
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
                _copy_permissions(old, file.fileno())
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _copy_permissions(source: AnyPath, descriptor: int) -> None:
    """Copies the owner, group, ACL and mode, as far as this user and file system allow."""
    with contextlib.suppress(OSError):  # On failure the file stays private.
        status = os.stat(source)
        mode = stat.S_IMODE(status.st_mode) & 0o777
        for owner, group in (-1, status.st_gid), (status.st_uid, -1):
            with contextlib.suppress(OSError):
                os.fchown(descriptor, owner, group)
        if os.fstat(descriptor).st_gid != status.st_gid:
            mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3  # Another group gains nothing.
        elif hasattr(os, "getxattr"):
            with contextlib.suppress(OSError):  # Most files have no ACL.
                os.removexattr(descriptor, _ACL)  # The one inherited from the folder.
            with contextlib.suppress(OSError):
                os.setxattr(descriptor, _ACL, os.getxattr(source, _ACL))
        os.fchmod(descriptor, mode)


def _sync_folder(folder: Path) -> None:
    """Makes a rename durable, except on shared and write-only folders that cannot be synced."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno in (errno.EIO, errno.ENOSPC, errno.EDQUOT):
            raise


@contextlib.contextmanager
def locking(path: AnyPath, busy: str) -> Iterator[None]:
    """Holds the exclusive lock on an existing file or folder, until the block or process ends.

    If another holds it, raises `FailedPreconditionError(busy)`. On a file system that has no
    locks, the block runs without one.
    """
    descriptor, process = os.open(path, os.O_RDONLY), os.getpid()
    try:
        with contextlib.suppress(OSError):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise FailedPreconditionError(busy) from None
        yield
    finally:
        if os.getpid() == process:  # Closing is not enough while a forked child has it open.
            with contextlib.suppress(OSError):
                fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)
