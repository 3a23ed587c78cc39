"""Converts traced runs and graphs to the formats that Perfetto and TensorBoard read."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, contents
from numflow.tracing import analysis, graphs

if TYPE_CHECKING:
    from numflow.proto import RunMetadata

__all__ = ["chrome_trace", "graph_def"]


def chrome_trace(run_metadata: RunMetadata) -> dict[str, Any]:
    """The run in Chrome's Trace Event format. Write it with `json.dump`, and open it in Perfetto.

    A device is a process, a kernel is a slice on its thread, and each allocator is a counter. Times
    count from the first kernel, whose Unix time is `otherData["start_nanos"]`.
    """
    from numflow.proto import RunMetadata

    if not isinstance(run_metadata, RunMetadata):
        raise InvalidArgumentError(
            f"chrome_trace takes an nf.RunMetadata, not {type(run_metadata)}. Convert TensorFlow's "
            "with nf.RunMetadata.FromString(theirs.SerializeToString())."
        )
    bars, fused = analysis.bars(run_metadata), analysis.fused(run_metadata)
    lines = {row.name: row.line for row in analysis.table(run_metadata, bars)}
    # Times are relative, because a double cannot hold Unix time to the nanosecond.
    origin = min((bar.start for bar in bars), default=0) // 1000 * 1000
    processes = {name: i for i, name in enumerate(dict.fromkeys(bar.device for bar in bars), 1)}
    lanes = dict.fromkeys((bar.device, bar.lane) for bar in bars)
    track_ids = {
        lane: {"pid": processes[lane[0]], "tid": tid}
        for tid, lane in enumerate(lanes, len(processes) + 2)
    }
    events = [_name_event("process_name", name, pid=pid) for name, pid in processes.items()]
    events += [_name_event("thread_name", lane, **ids) for (_, lane), ids in track_ids.items()]
    for bar in bars:
        details = {"name": bar.name, "op": bar.op, "inputs": bar.inputs, "outputs": bar.outputs}
        extras = {"line": lines.get(bar.name), "fused": fused.get(bar.name)}
        events.append(
            {"ph": "X", "cat": "Op", "name": bar.name, **track_ids[bar.device, bar.lane]}
            | {"ts": (bar.start - origin) / 1000, "dur": bar.duration / 1000}
            | {"args": details | {key: value for key, value in extras.items() if value}}
        )
    if curves := analysis.memory(run_metadata):
        events.append(_name_event("process_name", "Memory", pid=len(processes) + 1))
    for allocator, curve in curves.items():
        counter = {"ph": "C", "cat": "Memory", "name": allocator, "pid": len(processes) + 1}
        events += [counter | {"ts": (t - origin) / 1000, "args": {"bytes": n}} for t, n in curve]
    other = {"start_nanos": str(origin)}
    if job := run_metadata.session_metadata.name:
        other["job"] = job
    return {"traceEvents": events, "displayTimeUnit": "ns", "otherData": other}


def graph_def(graph: Graph) -> Any:
    """The graph as a `GraphDef` message, whose nodes have the names that traces use."""
    if not isinstance(graph, Graph):
        raise InvalidArgumentError(f"graph_def takes a Graph, not {graph!r}.")
    return graphs.graph_def(graph, list(contents(graph).nodes.values()))


def _name_event(kind: str, name: str, **ids: int) -> dict[str, Any]:
    """A metadata event that gives a name to a process or a thread."""
    return {"ph": "M", "name": kind, "args": {"name": name}, **ids}
