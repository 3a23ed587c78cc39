"""The checkpoint format: safetensors, with a version, a checksum and some JSON in its metadata.

A saved model is such a file too, with other arrays and notes.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from numflow import _files, _memory
from numflow._files import explaining as explaining
from numflow._memory import Array
from numflow.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
)

VERSION = 2  # Of checkpoints.
_MODEL_CONTAINER_VERSION = 1  # A saved model keeps its own version in its notes.
MODEL = "model"  # In the notes of a saved model, the version of its format.
_VERSION, _CHECKSUM, _NOTES = "numflow.version", "numflow.checksum", "numflow.notes"
_PLAIN_DTYPES = {"BOOL", "F16", "F32", "F64", *(f"{k}{n}" for k in "IU" for n in (8, 16, 32, 64))}


class Contents(NamedTuple):
    """`notes` is `None` for a file that holds weights and nothing to resume from."""

    arrays: Mapping[str, Array]
    notes: dict[str, Any] | None
    version: int = VERSION


def as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or not os.fspath(path):
        raise InvalidArgumentError(f"Expected a path, not {path!r}.")
    return Path(path).expanduser()


def _checksum(arrays: Mapping[str, Array], version: str, notes: str) -> str:
    """It must stay the same in later versions, so that a newer file is told from a damaged one."""
    digest = hashlib.sha256(json.dumps([version, notes]).encode())
    for name, array in sorted(arrays.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
    return digest.hexdigest()


def write(path: Path, arrays: dict[str, Array], notes: dict[str, Any]) -> None:
    if "__metadata__" in arrays:
        raise InvalidArgumentError("Safetensors cannot hold a variable named '__metadata__'.")
    _memory.require(sum(array.nbytes for array in arrays.values()), "Saving {}.".format)
    version = _MODEL_CONTAINER_VERSION if MODEL in notes else VERSION
    metadata = {_VERSION: str(version), _NOTES: json.dumps(notes)}
    metadata[_CHECKSUM] = _checksum(arrays, metadata[_VERSION], metadata[_NOTES])
    try:
        content = safetensors.numpy.save(arrays, metadata)
    except (SafetensorError, UnicodeError) as error:
        raise InvalidArgumentError(f"Cannot save {path}: {error}.") from None
    with explaining(f"save {path}"):
        path.resolve().parent.mkdir(parents=True, exist_ok=True)
        _files.write(path, content)


class _Lazy(Mapping[str, Array]):
    """Reads only the arrays that are asked for: a model may need a few of a large file's."""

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


def is_model(path: Path) -> bool:
    """Whether the file's header is that of a saved model."""
    try:
        return MODEL in _parsed(path, (_open(path).metadata() or {}).get(_NOTES, ""))
    except (DataLossError, InvalidArgumentError):
        return False


def read(path: Path) -> Contents:
    """To a session, a saved model is its weights."""
    contents = _read(path)
    return contents._replace(notes=None) if MODEL in (contents.notes or ()) else contents


def read_whole(path: Path) -> tuple[Mapping[str, Array], dict[str, Any] | None]:
    """The arrays and the notes, whether of a checkpoint or of a saved model."""
    return _read(path)[:2]


def _read(path: Path) -> Contents:
    """Raises `DataLossError` for a file that is damaged, or is not safetensors."""
    file = _open(path)
    metadata, arrays = file.metadata() or {}, _Lazy(path, file)
    if not {_VERSION, _CHECKSUM, _NOTES} & metadata.keys():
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
