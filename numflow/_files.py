"""Writing a file so that no reader, crash or full disk ever finds half of it."""

import os
import secrets
from pathlib import Path

DRAFT_SUFFIX = ".part"
_STEM = 48  # So many characters of any name fit in a draft's.


def write(path: Path, content: bytes) -> None:
    """The file is whole and on the disk before it takes the place of what was at `path`."""
    if path.exists() and not path.is_file():  # Such as /dev/stdout.
        path.write_bytes(content)
        return
    path = path.resolve()
    draft = path.with_name(f".{path.name[:_STEM]}.{secrets.token_hex(4)}{DRAFT_SUFFIX}")
    try:
        with draft.open("xb") as file:
            file.write(content)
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
