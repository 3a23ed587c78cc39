"""Opening a file of any format as a table."""

from __future__ import annotations

import contextlib
import difflib
import gzip
import io
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from numflow._files import explaining
from numflow.errors import DataLossError, InvalidArgumentError, NotFoundError
from numflow.tabular.formats import arrays, delimited, parquet
from numflow.tabular.formats.table import VERSION, Chunk, Table

# The first bytes of formats that are refused: NPY, XLS, Feather, bzip2, xz, Zstandard and JSON.
_OTHER_FORMATS = re.compile(
    rb'\x93NUMPY|\xd0\xcf\x11\xe0|ARROW1|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\[?\s*\{\s*"[^"]*"\s*:'
)


@contextlib.contextmanager
def open_table(
    path: Path,
    wanted: Sequence[str],
    encoding: str = "utf-8",
    decimal: str | None = None,
    parts: Sequence[str] = (),
    version: int = VERSION,
) -> Iterator[Table]:
    """Opens a file as a table, recognising the format by the file's first bytes.

    `wanted` are the columns that the caller will look for. `parts` are for an NPZ file: see
    `splits.choose`.
    """
    with contextlib.ExitStack() as stack:
        with _reading(path, encoding):
            if not path.exists():
                others = [other.name for other in path.parent.glob("*")]
                near = difflib.get_close_matches(path.name, others, 1)
                advice = f"did you mean {path.with_name(near[0])}?" if near else "check the path."
                raise NotFoundError(f"There is no file {path}; {advice}")
            file: Any = stack.enter_context(path.open("rb"))
            if file.peek().startswith(b"\x1f\x8b"):
                file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file)))
            start = file.peek()
            if start.startswith(b"PAR1\x15"):
                table = parquet.read(path, file, version)
            elif start.startswith((b"PK\x03\x04", b"PK\x05\x06")):
                archive = stack.enter_context(zipfile.ZipFile(file))
                table = arrays.read_npz(path, archive, wanted, parts, encoding)
            elif start[:3] in arrays.IDX_TYPES:
                table = arrays.read_idx(path, file)
            elif _OTHER_FORMATS.match(start):
                raise InvalidArgumentError(f"{path} {arrays.UNKNOWN_FORMAT}")
            else:
                codec = "utf-8-sig" if encoding == "utf-8" else encoding
                text = stack.enter_context(io.TextIOWrapper(file, codec, newline=""))
                table = delimited.read(path, text, wanted, decimal)
        table.chunks, table.version = _explained(table.chunks, path, encoding), version
        yield table


def _explained(chunks: Iterator[Chunk], path: Path, encoding: str) -> Iterator[Chunk]:
    with _reading(path, encoding):
        yield from chunks


@contextlib.contextmanager
def _reading(path: Path, encoding: str) -> Iterator[None]:
    """Turns the errors of decoding and decompressing into errors that name the file."""
    with explaining(f"read {path}"):
        try:
            yield
        except UnicodeError:
            raise InvalidArgumentError(
                f"{path} is not {encoding} text; save it as CSV in UTF-8, or name its encoding, "
                "as in --encoding cp1252 or --encoding utf-16."
            ) from None
        except (EOFError, zlib.error, zipfile.BadZipFile, pa.ArrowException) as error:
            raise DataLossError(
                f"{path} is damaged or cut short; fetch it again: {error}"
            ) from None
