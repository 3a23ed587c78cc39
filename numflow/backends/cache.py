"""The disk cache of compiled kernels.

An entry is a SHA-256 digest and the bytes that it covers, in a file named by its key. It is written
under another name and then renamed, so writers cannot mix. An entry that is damaged, or that
another user could have written, counts as missing. A cache that cannot be used only costs time.
When the cache outgrows its limits, the least recently used entries are deleted.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import tempfile
import warnings
from pathlib import Path

from numflow import _system

MAX_ENTRIES = 20_000
MAX_BYTES = 256 * 2**20

_DIGEST_BYTES = hashlib.sha256().digest_size
_SUFFIX = ".numflow"  # The folder may be shared with tools that also name files by a hash.
# Matches a cache entry, or the draft of one that a killed writer left behind.
_OWN_FILE = re.compile(r"[0-9a-f]{40}\.numflow(-\w+\.part)?")


def _prepare(folder: Path) -> bool:
    """Creates `folder` if need be, and returns whether it is private and writable."""
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        return _system.is_private(folder.stat()) and os.access(folder, os.W_OK | os.X_OK)
    except OSError:
        return False


def find_folder() -> Path | None:
    """Finds a usable folder: `NUMFLOW_CACHE_DIR`, the user's cache folder, or a temporary one."""
    if chosen := os.environ.get("NUMFLOW_CACHE_DIR"):
        if _prepare(Path(chosen)):
            return Path(chosen)
        warnings.warn(
            f"NUMFLOW_CACHE_DIR={chosen} is not used: the cache holds code, so it needs a folder "
            "that you own and can write, and that nobody else can write.",
            stacklevel=2,
        )
    import platformdirs

    with contextlib.suppress(OSError, RuntimeError):  # No home folder; no temporary folder.
        if _prepare(usual := platformdirs.user_cache_path("numflow")):
            return usual
    with contextlib.suppress(OSError):
        spare = Path(tempfile.gettempdir()) / f"numflow-{_system.user_id()}"
        if not spare.is_symlink() and _prepare(spare):  # Anyone could have put a link there.
            return spare
    return None


def _digest(key: str, payload: bytes) -> bytes:
    return hashlib.sha256(key.encode() + payload).digest()


def read(folder: Path, key: str) -> bytes | None:
    """Returns an entry's payload, or `None` if the entry is missing or cannot be trusted."""
    path = folder / f"{key}{_SUFFIX}"
    try:
        with path.open("rb") as file:
            content = file.read() if _system.is_private(os.fstat(file.fileno())) else b""
    except OSError:
        return None
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    if digest != _digest(key, payload):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # Many file systems do not record a read.
    return payload


def write(folder: Path, key: str, payload: bytes) -> None:
    """Stores an entry, or does nothing if the file system refuses."""
    name = f"{key}{_SUFFIX}"
    with contextlib.suppress(OSError):
        descriptor, draft = tempfile.mkstemp(".part", f"{name}-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(_digest(key, payload) + payload)
            os.replace(draft, folder / name)
        finally:
            Path(draft).unlink(missing_ok=True)
        if key.endswith("00"):  # One write in 256, over all processes, pays for the listing.
            _prune(folder)


def _prune(folder: Path) -> None:
    """Deletes the least recently used entries that are beyond the limits."""
    files = []
    for name in filter(_OWN_FILE.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # Another process may be pruning too.
            status = (folder / name).stat()
            files.append((status.st_mtime, status.st_size, name))
    total = 0
    for count, (_, size, name) in enumerate(sorted(files, reverse=True), 1):
        total += size
        if count > MAX_ENTRIES or total > MAX_BYTES:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
