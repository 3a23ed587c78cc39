"""The lowering of the ops behind datasets and random ops, which read and advance counters."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping
from typing import NamedTuple

from numflow.compiler.passes import counters
from numflow.compiler.passes.expand import PrimitiveGraph
from numflow.compiler.passes.prune import Pruned
from numflow.compiler.passes.writes import Write
from numflow.graph.core import Node, Tensor
from numflow.graph.dtypes import BOOL
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.math import elementwise


class Batch(NamedTuple):
    """A batch whose size is computed from the session's state."""

    node: Tensor  # The vector of that size, in the compiler's graph.
    size: Tensor  # The scalar that computes the size, in the user's graph.
    dataset: Node  # The dataset's draw, in the user's graph.


def number(graph: PrimitiveGraph, run: Pruned, draw: Tensor) -> tuple[Tensor, list[Write]]:
    """The number that `draw` has in `run`, and the writes that advance its counter."""
    request, counter = run.request, graph.slot(draw.inputs[0])
    if draw in run.side.draws:
        slot = functools.partial(graph.slot, request.graph.global_step)
        value, changes = counters.side_draw(draw, request.by_hook, slot)
    elif draw in run.advancing:
        value, changes = counter, {counter: counter + 1}
    else:
        return elementwise.maximum(counter - 1, 0), []
    if request.dry and request.draws is None:
        return value, []
    return value, [Write(variable, new, None) for variable, new in changes.items()]


def reset_side_counters(graph: PrimitiveGraph, run: Pruned) -> Write:
    """The write that makes every side counter start again from training's last draw."""
    resets = graph.slot(run.request.graph.global_step, counters.RESETS)
    return Write(resets, resets + 1, None)


def batch_size(graph: PrimitiveGraph, node: Tensor) -> Batch:
    """Lowers a `BATCH_RANGE` node to a source whose size binding supplies."""
    size = node.inputs[0]
    # The draw serves to name the dataset that has ended. Any other size is never 0.
    [dataset] = [x for x in ancestors([size]) if x.op.effect is Effect.DRAW] or [node]
    return Batch(graph.source(sources.BATCH_RANGE, node), size, dataset)


def is_last(
    graph: PrimitiveGraph, run: Pruned, node: Tensor, values: Mapping[Node, Tensor]
) -> Tensor:
    """Lowers an `is_last` node: whether `run` draws the last batch of one of its datasets."""
    batches = dict(node.attrs["datasets"])
    ends = [
        graph.slot(draw.inputs[0]) == batches[draw.attrs["path"]] - 1
        for draw in run.nodes
        if draw in run.advancing and draw.attrs["path"] in batches
    ]
    ends += [values[x] for x in node.inputs if x in values]
    return functools.reduce(operator.or_, ends, sources.scalar(False, BOOL, graph))
