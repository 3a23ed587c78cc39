"""Writing a file so that no reader, crash or full disk ever finds half of it."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

DRAFT_SUFFIX = ".part"
_STEM = 48  # So many characters of any name fit in a draft's.


def write(path: Path, content: bytes) -> None:
    with writing(path, "b") as file:
        file.write(content)


@contextlib.contextmanager
def writing(path: Path, mode: str, **options: Any) -> Iterator[IO[Any]]:
    """The file is whole and on the disk before it takes the place of what was at `path`.

    `mode` is "b" or "t", and `options` are for `open`.
    """
    is_open = str(path).startswith(("/dev/std", "/dev/fd/"))  # It may be a log, after `>>`.
    if is_open or (path.exists() and not path.is_file()):
        with path.open(f"a{mode}", **options) as file:
            yield file
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:_STEM]}.{secrets.token_hex(4)}{DRAFT_SUFFIX}")
    try:
        with draft.open(f"x{mode}", **options) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)
