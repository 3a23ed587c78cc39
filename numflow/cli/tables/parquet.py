"""Parquet files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from numflow.cli.tables.table import CHUNK_CELLS, Cells, Chunk, Table, listing


def read(path: Path, file: IO[bytes]) -> Table:
    reader = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
    fields = list(reader.schema_arrow)
    places = [i for i, field in enumerate(fields) if _is_plain(field.type)]

    def chunks() -> Iterator[Chunk]:
        row = 1
        for batch in reader.iter_batches(CHUNK_CELLS // max(len(fields), 1) + 1, use_threads=False):
            rows = np.arange(row, row := row + len(batch))
            yield Chunk([_cells(batch.column(i)) for i in places], rows)

    table = Table(path, [fields[i].name for i in places], chunks())
    if others := [field.name for field in fields if not _is_plain(field.type)]:
        table.notes.append(f"Left out, as neither numbers nor text: {listing(others)}.")
    return table


def _is_plain(kind: pa.DataType) -> bool:
    is_bytes = "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType)
    return not (is_bytes or pa.types.is_nested(kind))


def _cells(array: Cells) -> Cells:
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return array
    if pa.types.is_timestamp(array.type):
        array = array.cast(pa.timestamp(array.type.unit))  # In UTC.
    return array.cast(pa.string())
