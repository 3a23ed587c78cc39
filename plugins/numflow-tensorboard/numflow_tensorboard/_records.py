"""The framing of an event file: each record is its length and its bytes, each with a checksum."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import google_crc32c


def framed(record: bytes) -> bytes:
    """`record` as it is stored in an event file."""
    length = struct.pack("<Q", len(record))
    return length + _checksum(length) + record + _checksum(record)


def records_in(path: Path) -> Iterator[bytes]:
    """A file's records, up to the first truncated or damaged one, as in TensorBoard."""
    with path.open("rb") as file:
        while len(length := file.read(8)) == 8 and file.read(4) == _checksum(length):
            record = file.read(*struct.unpack("<Q", length))
            if file.read(4) != _checksum(record):
                return
            yield record


def _checksum(content: bytes) -> bytes:
    """The masked CRC-32C that the TFRecord format uses."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
