"""Reading NPZ and IDX files. In both, an array is stored as a header followed by its rows."""

from __future__ import annotations

import math
import re
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pyarrow as pa

from numflow import _memory
from numflow.errors import DataLossError, InvalidArgumentError
from numflow.tabular.formats import splits
from numflow.tabular.formats.table import CHUNK_CELLS, Cells, Chunk, Table, fold, listing, quoted

MAX_ROW_VALUES = 200_000
UNKNOWN_FORMAT = "is not CSV, TSV, Parquet, NPZ or IDX; save it as one of those."
IDX_NAME = "images"
IDX_TYPES = {
    bytes([0, 0, code]): np.dtype(name)
    for code, name in {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}.items()
}


class _StoredArray(NamedTuple):
    """An array in a file whose header has been read, so that its data comes next."""

    file: IO[bytes]
    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]

    def parts(self, step: int, encoding: str) -> Iterator[Cells]:
        """Yields the array's cells, `step` rows at a time."""
        # In Fortran order no row is contiguous, so the whole array is read at once.
        rows, *shape = self.shape
        whole = self._read(self.shape[::-1]).T if self.is_fortran else None
        for start in range(0, rows, step):
            size = min(step, rows - start)
            part = self._read((size, *shape)) if whole is None else whole[start : start + size]
            if part.size > size:
                yield part
            elif part.dtype.kind in "iuf":
                yield pa.array(part.ravel() if part.itemsize <= 8 else part.ravel().astype(float))
            elif part.dtype.kind == "m":
                yield pa.array(part.ravel() / np.timedelta64(1, "s"), from_pandas=True)
            elif part.dtype.kind == "S":
                yield pa.array([x.decode(encoding) for x in part.ravel().tolist()], pa.string())
            else:
                yield pa.array(part.ravel().astype(str).tolist(), pa.string())
        self.file.read(1)  # Reading to the end makes zipfile and gzip verify the checksum.

    def _read(self, shape: tuple[int, ...]) -> _memory.Array:
        size = math.prod(shape) * self.dtype.itemsize
        _memory.require(size, "Reading an array {}.".format)
        if len(content := self.file.read(size)) < size:
            raise EOFError("an array has fewer rows than its header says.")
        array = np.frombuffer(content, self.dtype).reshape(shape)
        return array.astype(self.dtype.newbyteorder("="), copy=False)


def read_idx(path: Path, file: IO[bytes]) -> Table:
    """Reads an IDX file as a table with one column."""
    start = file.read(4)
    sizes = file.read(4 * start[-1])
    if len(start) < 4 or not sizes or len(sizes) < 4 * start[-1]:
        raise EOFError("its header is incomplete.")
    shape = tuple(np.frombuffer(sizes, ">u4").tolist())
    return _table(path, {IDX_NAME: _StoredArray(file, shape, False, IDX_TYPES[start[:3]])})


def labels_beside(path: Path) -> Path:
    """Names the labels' file as MNIST does: train-labels-idx1-ubyte for train-images-idx3-ubyte."""
    return path.with_name(re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")))


def read_npz(
    path: Path, archive: zipfile.ZipFile, wanted: Sequence[str], parts: Sequence[str], encoding: str
) -> Table:
    """Reads an NPZ file as a table with a column for each array.

    An array whose length differs from that of the `wanted` arrays is left out. Of arrays named like
    x_train and x_test, only those of one of `parts` are read.
    """
    members = [name for name in archive.namelist() if name.endswith(".npy")]
    if not members:
        raise InvalidArgumentError(f"{path} {UNKNOWN_FORMAT}")
    stored = {}
    for member in members:
        try:
            file = archive.open(member)
            is_first = np.lib.format.read_magic(file) == (1, 0)
            read = getattr(np.lib.format, f"read_array_header_{1 if is_first else 2}_0")
            stored[member.removesuffix(".npy")] = _StoredArray(file, *read(file))
        except (ValueError, RuntimeError) as error:
            raise DataLossError(f"Cannot read {quoted(member)} in {path}: {error}") from None
    aliases, unread = splits.choose([*stored], wanted, parts)
    stored = {name: array for name, array in stored.items() if name not in unread}
    keys = {fold(aliases.get(name, name)) for name in wanted}
    needed = {name: array.shape[:1] for name, array in stored.items() if fold(name) in keys}
    if len(set(needed.values())) > 1 or () in needed.values():
        raise InvalidArgumentError(f"In {path}, {listing([*needed])} need one row per example.")
    length = max(needed.values() or [array.shape[:1] for array in stored.values()])
    others = [name for name, array in stored.items() if array.shape[:1] != length or not length]
    table = _table(
        path, {name: array for name, array in stored.items() if name not in others}, encoding
    )
    table.aliases = aliases
    if paired := sorted({new for old, new in aliases.items() if old != new}):
        table.notes.append(f"Read the arrays {listing(paired)}.")
    if unread:
        table.notes.append(f"Left out, as another part of the data: {listing(unread)}.")
    if others:
        table.notes.append(f"Left out, as having another number of rows: {listing(others)}.")
    return table


def _table(path: Path, stored: dict[str, _StoredArray], encoding: str = "utf-8") -> Table:
    width = 0
    for name, array in stored.items():
        width += (size := math.prod(array.shape[1:]))
        kinds = "biuf" if size > 1 else "biufSUM" + "m" * _has_fixed_unit(array.dtype)
        if array.dtype.kind not in kinds or min(size, array.dtype.itemsize, array.shape[0] + 1) < 1:
            raise InvalidArgumentError(
                f"The array {quoted(name)} of {path} is {array.dtype}{list(array.shape)}; save "
                "numbers, or one text per row with .astype(str). Pickled objects are never loaded."
            )
    if width > MAX_ROW_VALUES:
        raise InvalidArgumentError(
            f"{path} has {width:,} values in a row, and the limit is {MAX_ROW_VALUES:,}."
        )

    def chunks() -> Iterator[Chunk]:
        row, step = 1, CHUNK_CELLS // width
        for parts in zip(*(x.parts(step, encoding) for x in stored.values()), strict=True):
            yield Chunk(list(parts), np.arange(row, row := row + len(parts[0])))

    return Table(path, list(stored), chunks())


def _has_fixed_unit(dtype: np.dtype[Any]) -> bool:
    """Whether `dtype` is a duration that can be given in seconds, as one in months cannot."""
    return dtype.kind == "m" and np.datetime_data(dtype)[0] not in ("Y", "M", "generic")
