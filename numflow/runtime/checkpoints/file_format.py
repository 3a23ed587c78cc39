"""The checkpoint format: safetensors, with a version, a checksum and some JSON in its metadata.

A saved model is such a file too, with other arrays and notes.
"""

from __future__ import annotations

import contextlib
import enum
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from numflow import _files, _memory
from numflow._files import explaining
from numflow._memory import Array
from numflow.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
)

VERSION = 2  # The format version of checkpoints.
_MODEL_CONTAINER_VERSION = 1  # A saved model keeps its own version in its notes.
MODEL = "model"  # In the notes of a saved model, the version of its format.
SAVER = "saver"  # In the notes of a file that a CheckpointSaver wrote, the id of its job.
_VERSION, _CHECKSUM, _NOTES = "numflow.version", "numflow.checksum", "numflow.notes"
_OWN_KEYS = {_VERSION, _CHECKSUM, _NOTES}
_METADATA, _MAX_HEADER_BYTES = "__metadata__", 100_000_000  # Both are fixed by safetensors.
_PLAIN_DTYPES = {"BOOL", "F16", "F32", "F64", *(f"{k}{n}" for k in "IU" for n in (8, 16, 32, 64))}


class FileKind(enum.Enum):
    """What a path holds. The values are for messages."""

    CHECKPOINT = "a checkpoint"
    MODEL = "a saved model"
    WEIGHTS = "another tool's weights"
    UNKNOWN = "damaged, or not safetensors"
    NO_FILE = "missing, or not a regular file"


class Header(NamedTuple):
    """What a file's header says: its kind, its JSON notes and its format version."""

    kind: FileKind
    notes: dict[str, Any]
    version: str | None = None


class Contents(NamedTuple):
    """What a file holds.

    Attributes:
        notes: The JSON notes; `None` for a file that holds weights and nothing to resume from.
        version: The version of numflow's format; `None` for another tool's file.
    """

    arrays: Mapping[str, Array]
    notes: dict[str, Any] | None
    version: int | None = None


def as_path(path: Any) -> Path:
    """Checks a path that the user gave, and expands `~` in it."""
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidArgumentError(f"Expected a path, not {path!r}.")
    return Path(path).expanduser()


def _checksum(arrays: Mapping[str, Array], version: str, notes: str) -> str:
    """Hashes a file's contents.

    Later versions must hash in the same way, so that a newer file is told from a damaged one.
    """
    digest = hashlib.sha256(json.dumps([version, notes]).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(
    path: Path,
    arrays: dict[str, Array],
    notes: dict[str, Any],
    *,
    inputs: Iterable[_files.AnyPath] = (),
    like: Path | None = None,
) -> None:
    """Writes a checkpoint or a saved model atomically.

    The arrays are streamed to the file, since safetensors' own writer copies them all twice.
    `inputs` and `like` are as for `_files.writing`.
    """
    if _METADATA in arrays:
        raise InvalidArgumentError(f"Safetensors cannot hold a variable named {_METADATA!r}.")
    version = _MODEL_CONTAINER_VERSION if MODEL in notes else VERSION
    metadata = {_VERSION: str(version), _NOTES: json.dumps(notes)}
    metadata[_CHECKSUM] = _checksum(arrays, metadata[_VERSION], metadata[_NOTES])
    # With the widest dtypes first, every array is aligned.
    in_order = dict(sorted(arrays.items(), key=lambda item: (-item[1].itemsize, item[0])))
    start = _encoded_header(path, in_order, metadata)
    with explaining(f"save {path}"):
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        with _files.writing(path, "b", inputs=inputs, like=like) as file:
            file.write(start)
            for array in in_order.values():
                file.write(array.reshape(-1).view(np.uint8).data)


def _encoded_header(path: Path, arrays: dict[str, Array], metadata: dict[str, str]) -> bytes:
    """Returns safetensors' header: its length in 8 bytes, then JSON padded to a multiple of 8."""
    table: dict[str, Any] = {_METADATA: metadata}
    end = 0
    for name, array in arrays.items():
        kind = array.dtype.kind.upper()
        if (dtype := "BOOL" if kind == "B" else f"{kind}{8 * array.itemsize}") not in _PLAIN_DTYPES:
            raise InvalidArgumentError(f"Cannot save {path}: {name!r} is {array.dtype}.")
        offsets = end, (end := end + array.nbytes)
        table[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    try:
        text = json.dumps(table, ensure_ascii=False, separators=(",", ":")).encode()
    except UnicodeError as error:
        raise InvalidArgumentError(f"Cannot save {path}: {error}.") from None
    text = text.ljust(_memory.round_up(len(text), 8))
    if len(text) > _MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"Cannot save {path}: its names and notes take {len(text):,} bytes, and safetensors "
            f"reads at most {_MAX_HEADER_BYTES:,}. Keep hooks' large state in arrays."
        )
    return len(text).to_bytes(8, "little") + text


class _Lazy(Mapping[str, Array]):
    """A file's arrays, each read when it is asked for. A model may need few of a large file's."""

    def __init__(self, path: Path, file: Any) -> None:
        self._path, self._file, self._names = path, file, dict.fromkeys(file.keys())

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, name: str) -> Array:
        dtype = self._file.get_slice(name).get_dtype()
        if dtype == "BF16":
            import ml_dtypes  # noqa: F401 (it teaches NumPy the dtype)

            return np.asarray(self._file.get_tensor(name), np.float32)
        if dtype not in _PLAIN_DTYPES:
            raise InvalidArgumentError(f"{name!r} in {self._path} is {dtype}, which is not read.")
        return np.asarray(self._file.get_tensor(name))


def _open(path: Path) -> Any:
    with explaining(f"read {path}"):
        path.stat()
        if not path.is_file():
            raise InvalidArgumentError(f"Cannot read {path}: it is not a regular file.")
        path.open("rb").close()  # Safetensors reports a file that may not be read as missing.
        try:
            return safe_open(path, "numpy")
        except SafetensorError as error:
            raise DataLossError(f"{path} is damaged, or is not safetensors: {error}.") from None


def _parsed(path: Path, notes: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(parsed := json.loads(notes), dict):
            return parsed
    raise DataLossError(f"{path} is damaged: its notes are not a JSON object.")


def header(path: Path) -> Header:
    """Reads a file's header, without reading its arrays or checking its checksum."""
    try:
        metadata = _open(path).metadata() or {}
    except DataLossError:
        return Header(FileKind.UNKNOWN, {})
    except (InvalidArgumentError, NotFoundError):
        return Header(FileKind.NO_FILE, {})
    if not _OWN_KEYS & metadata.keys():
        return Header(FileKind.WEIGHTS, {})
    try:
        notes = _parsed(path, metadata.get(_NOTES, ""))
    except DataLossError:
        notes = {}
    return Header(
        FileKind.MODEL if MODEL in notes else FileKind.CHECKPOINT, notes, metadata.get(_VERSION)
    )


def is_model(path: Path) -> bool:
    """Whether the file's header is that of a saved model."""
    return header(path).kind is FileKind.MODEL


def read(path: Path) -> Contents:
    """Reads a file for a session to restore. A saved model counts as plain weights."""
    contents = _read(path)
    return contents._replace(notes=None) if MODEL in (contents.notes or ()) else contents


def read_whole(path: Path) -> tuple[Mapping[str, Array], dict[str, Any] | None]:
    """Reads the arrays and the notes, whether of a checkpoint or of a saved model."""
    return _read(path)[:2]


def _read(path: Path) -> Contents:
    """Reads and verifies a file. Raises `DataLossError` if it is damaged, or is not safetensors."""
    file = _open(path)
    metadata, arrays = file.metadata() or {}, _Lazy(path, file)
    if not _OWN_KEYS & metadata.keys():
        return Contents(arrays, None)
    _memory.require(path.stat().st_size, lambda complaint: f"Reading {path} {complaint}.")
    version, notes, whole = metadata.get(_VERSION, ""), metadata.get(_NOTES, ""), dict(arrays)
    if metadata.get(_CHECKSUM) != _checksum(whole, version, notes):
        raise DataLossError(f"{path} is damaged: its checksum does not match.")
    if version not in map(str, range(1, VERSION + 1)):
        raise FailedPreconditionError(
            f"{path} has format version {version}, and this numflow reads up to {VERSION}. "
            "Upgrade numflow."
        )
    return Contents(whole, _parsed(path, notes), int(version))
