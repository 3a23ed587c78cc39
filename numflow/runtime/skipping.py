"""Passing over batches of a dataset without training on them."""

from __future__ import annotations

import contextlib

from numflow import _nest
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.readers import DatasetInGraph
from numflow.declarations.training_ops import TrainingOps
from numflow.graph.walk import ancestors
from numflow.ops.sources import PLACEHOLDER
from numflow.runtime.engine import Engine
from numflow.runtime.executable import EndOfData


def pass_over(engine: Engine, read: DatasetInGraph, batches: int) -> int:
    """Moves a dataset on by `batches`, or to its end, and returns by how many it moved."""
    counter, total = read.draw.inputs[0], read.source.total_batches
    start = int(engine.state.read(counter))
    if total is None:
        has_ended = _read_stream(engine, read, batches)
    else:
        engine.state.store({counter: max(min(start + batches, total), start)})
        has_ended = start < total <= start + batches
    engine.state.reset_side_counters({counter: None})
    if has_ended:
        _close_windows(engine, read)
    return int(engine.state.read(counter)) - start


def _read_stream(engine: Engine, read: DatasetInGraph, batches: int) -> bool:
    """Reads `batches`, since nothing else tells where a stream ends. Says if one was its last."""
    source, draw, has_ended = read.source, read.draw, False
    has_windows = any(training.window for training in TrainingOps.of(engine.graph).all)
    is_last = source.is_last_batch(draw) if has_windows and source.epochs is not None else None
    fetches = _nest.leaves(read.batch)[0], *([] if is_last is None else [is_last])
    request = Request(engine.graph, fetches, dry=True, draws=frozenset([draw]))
    with contextlib.suppress(EndOfData):
        for _ in range(batches):
            has_ended = any(engine.run(request, ())[1:])
    return has_ended


def _close_windows(engine: Engine, read: DatasetInGraph) -> None:
    """Ends the windows that the dataset fills. One whose update needs a feed awaits its `flush`."""
    for training in TrainingOps.of(engine.graph).all:
        window = training.window
        if window and engine.state.read(window.held) and read.draw in {*ancestors([training.op])}:
            request = Request(engine.graph, (), (window.close,))
            if all(node.op is not PLACEHOLDER for node in Pruned(request).nodes):
                engine.run(request, ())
