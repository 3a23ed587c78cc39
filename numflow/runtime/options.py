"""`RunOptions` and `RunMetadata` as arguments. Protobuf is imported only if they are given."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from numflow._arguments import integer
from numflow.errors import InvalidArgumentError

if TYPE_CHECKING:
    from numflow.proto import RunMetadata, RunOptions


def check(options: Any, run_metadata: Any = None) -> None:
    """Checks the `options` and `run_metadata` that a user gave."""
    from numflow.proto import RunMetadata, RunOptions

    if not isinstance(options, RunOptions | None):
        raise InvalidArgumentError(f"options must be an nf.RunOptions, not {type(options)}.")
    if not isinstance(run_metadata, RunMetadata | None):
        raise InvalidArgumentError(
            f"run_metadata must be an nf.RunMetadata, not {type(run_metadata)}."
        )
    if options is not None:
        integer("timeout_in_ms", options.timeout_in_ms)


def merge(parts: Iterable[RunOptions]) -> RunOptions:
    """Merges `parts` into new options. Trace levels and flags are ORed; the least timeout wins."""
    from numflow.proto import RunOptions

    merged = RunOptions()
    for part in parts:
        check(part)
        level: Any = merged.trace_level | part.trace_level
        timeout = min(filter(None, (merged.timeout_in_ms, part.timeout_in_ms)), default=0)
        merged.MergeFrom(part)
        merged.trace_level, merged.timeout_in_ms = level, timeout
    return merged


def full_trace() -> RunOptions:
    from numflow.proto import RunOptions

    return RunOptions(trace_level=RunOptions.FULL_TRACE)


def new_metadata() -> RunMetadata:
    from numflow.proto import RunMetadata

    return RunMetadata()


def asks_for_metadata(options: RunOptions | None) -> bool:
    return options is not None and bool(options.trace_level or options.output_partition_graphs)
