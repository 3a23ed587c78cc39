"""Reading Parquet files."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from numflow.tabular.formats.table import CHUNK_CELLS, Cells, Chunk, Table, listing

_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}


def read(path: Path, file: IO[bytes], version: int) -> Table:
    """Reads a Parquet file as a table, leaving out binary and nested columns."""
    reader = pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False)
    fields = list(reader.schema_arrow)
    places = [i for i, field in enumerate(fields) if _is_plain(field.type)]

    def chunks() -> Iterator[Chunk]:
        row = 1
        for batch in reader.iter_batches(CHUNK_CELLS // max(len(fields), 1) + 1, use_threads=False):
            rows = np.arange(row, row := row + len(batch))
            yield Chunk([_cells(batch.column(i), version) for i in places], rows)

    table = Table(path, [fields[i].name for i in places], chunks())
    if others := [field.name for field in fields if not _is_plain(field.type)]:
        table.notes.append(f"Left out, as neither numbers nor text: {listing(others)}.")
    if version > 1 and (spans := [x.name for x in fields if pa.types.is_duration(x.type)]):
        table.notes.append(f"Read as seconds: {listing(spans)}.")
    return table


def _is_plain(kind: pa.DataType) -> bool:
    is_bytes = "binary" in str(kind) or isinstance(kind, pa.BaseExtensionType)
    return not (is_bytes or pa.types.is_nested(kind))


def _cells(array: Cells, version: int) -> Cells:
    """Converts an array to numbers or text. From version 2, a time's stored unit has no effect."""
    kind = array.type
    if pa.types.is_integer(kind) or pa.types.is_floating(kind):
        return array
    if pa.types.is_duration(kind) and version > 1:
        counts = array.cast(pa.int64()).cast(pa.float64(), safe=False)
        return pc.divide(counts, float(_PER_SECOND[kind.unit]))
    is_moment = pa.types.is_timestamp(kind)
    text = (array.cast(pa.timestamp(kind.unit)) if is_moment else array).cast(pa.string())
    if (is_moment or pa.types.is_time(kind)) and version > 1:
        text = pc.replace_substring_regex(text, r"(\.\d*[1-9])0+$|\.0+$", r"\1")
        if is_moment and kind.tz:  # The cast gave UTC.
            text = pc.binary_join_element_wise(text, "Z", "")
    return text
