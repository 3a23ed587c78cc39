"""Buffering a table's rows, so that it can be read one whole column at a time."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from numflow import _memory
from numflow._files import explaining
from numflow.errors import InvalidArgumentError
from numflow.tabular.formats.table import Column, Table, quoted

_IN_MEMORY = 2**26
_MAX_BYTES = 2**31  # Arrow's limit for one array of text.


@contextlib.contextmanager
def by_column(table: Table) -> Iterator[Callable[[int], Column]]:
    """Reads all rows, and gives a function that returns the whole column at a position.

    Text takes several times the space of the numbers that it spells, so it is kept on disk.
    """
    blocks: dict[int, list[_memory.Array]] = {}
    numbers, values = [], 0
    with (
        explaining(f"keep a copy of {table.path} in {tempfile.gettempdir()}"),
        tempfile.SpooledTemporaryFile(_IN_MEMORY) as file,
    ):
        with contextlib.ExitStack() as stack:
            writer = None
            for chunk in table.chunks:
                numbers.append(np.delete(chunk.rows, chunk.empty))
                plain = {}
                for place, part in enumerate(chunk.columns):
                    if isinstance(part, np.ndarray):
                        blocks.setdefault(place, []).append(part)
                    else:
                        plain[str(place)] = part
                    values += getattr(part, "size", len(part))
                _memory.require(8 * values, "Training on so many rows {}; use fewer.".format)
                batch = pa.record_batch(plain)
                if chunk.empty:
                    batch = batch.filter(np.isin(chunk.rows, numbers[-1]))
                writer = writer or stack.enter_context(
                    pq.ParquetWriter(file, batch.schema, compression="none", use_dictionary=False)
                )
                if len(batch):
                    writer.write_batch(batch)
        if not sum(map(len, numbers)):
            raise InvalidArgumentError(f"{table.path} has no rows of data; add some.")
        is_small = file.tell() < _IN_MEMORY // 4
        rows, reader = np.concatenate(numbers), pq.ParquetFile(file)
        whole = reader.read(use_threads=False) if is_small else None  # Each read is slow to start.

        def column(place: int) -> Column:
            name = table.names[place]
            if place in blocks:
                if len(blocks[place]) > 1:
                    blocks[place] = [np.concatenate(blocks[place])]
                return Column(table, name, blocks[place][0], rows)
            part = reader.read([str(place)], use_threads=False) if whole is None else whole
            cells = part.column(str(place))
            if cells.nbytes >= _MAX_BYTES:
                raise InvalidArgumentError(f"The column {quoted(name)} is over 2 GiB; --ignore it.")
            return Column(table, name, cells.combine_chunks(), rows)

        yield column
        blocks.clear()
