"""Reads trace files."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from numflow.errors import DataLossError, InvalidArgumentError

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

MAX_BYTES = 2**28


def read(path: Path) -> RunMetadata:
    """Parses the `RunMetadata` in a file, and refuses a file that is damaged or has no timings."""
    from google.protobuf.message import DecodeError

    from numflow.proto import RunMetadata

    size = path.stat().st_size
    if not path.is_file():
        raise InvalidArgumentError(f"{path} is not a regular file.")
    if not size:
        raise DataLossError(f"{path} is empty.")
    if size > MAX_BYTES:
        raise InvalidArgumentError(f"{path} is over {MAX_BYTES >> 20} MiB, the limit for a trace.")
    try:
        metadata = RunMetadata.FromString(path.read_bytes())
    except (DecodeError, UnicodeError):
        raise DataLossError(f"{path} is cut short, or is not a serialised RunMetadata.") from None
    nodes = (node for stats in metadata.step_stats.dev_stats for node in stats.node_stats)
    if not any(
        node.node_name and (node.all_start_micros or node.all_start_nanos) for node in nodes
    ):
        raise DataLossError(f"{path} has no timings: it is not the RunMetadata of a traced run.")
    return metadata
