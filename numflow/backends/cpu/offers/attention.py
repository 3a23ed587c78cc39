"""When the CPU uses its kernels for attention and its gradients, and their tasks."""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np

from numflow.backends.cpu.kernels import offered
from numflow.backends.cpu.kernels.attention import arithmetic, layout
from numflow.backends.cpu.kernels.attention.kernel import AttentionKernel
from numflow.backends.cpu.llvm import loader, processor
from numflow.backends.cpu.run.tasks import Task, TaskContext, ranged_task, strided
from numflow.compiler.plan import Call, View
from numflow.ops.nn import attention

_MODES = {
    attention.ATTENTION: layout.FORWARD,
    attention.ATTENTION_GRADIENT: layout.BACKWARD,
    attention.ATTENTION_SCORES_GRADIENT: layout.SCORES,
}
_FEW = 16  # Queries or keys.
_MANY_TILES = 8  # With fewer, smaller tiles follow a causal mask more closely.
_SHORT_BYTES = 256 * 1024  # A longer problem spends little of its time waiting for its rows.
_MOST_AHEAD = 4  # More prefetches at once would have to wait for each other.


def _tile_rows(rows: int, item: int, is_causal: bool) -> int:
    """The rows of a tile, for a problem with so many in all."""
    size = processor.vector_bytes()
    lanes, most = size // item, arithmetic.widest(size)
    fills_wide_tiles = not is_causal and -rows % (most * lanes) < 2 * lanes
    is_wide = fills_wide_tiles or rows >= _MANY_TILES * most * lanes
    return lanes * (1 if rows <= lanes else most if is_wide else 2)


def _ahead(facts: layout.Layout, queries: int, group: int, keys: int) -> int:
    """The header's word of that name, which spreads the prefetching over a problem's time."""
    row_bytes = facts.row_bytes(facts.key_width) + facts.row_bytes(facts.value_width)
    if (queries * group + keys) * row_bytes > _SHORT_BYTES:
        return 0
    turns = queries * group * keys // (256 if facts.mode == layout.FORWARD else 128)
    return min(-(-max(queries, keys) // max(turns, 1)), _MOST_AHEAD)


def _task(call: Call[View], context: TaskContext) -> Task:
    mode, attrs, (query, key, value) = _MODES[call.node.op], call.node.attrs, call.inputs[:3]
    *batch, keys, key_heads, _ = key.shape
    queries, group, widths = query.shape[-3], attrs["group"], (key.shape[-1], value.shape[-1])
    rows = _tile_rows(queries * group, query.dtype.itemsize, "last" in attrs["extras"])
    tiles = -(-queries * group // rows)
    facts = layout.Layout(mode, query.dtype.name, *widths, attrs["extras"], rows, tiles > 1)
    pieces = max(tiles, -(-keys // layout.BLOCK)) if mode == layout.BACKWARD else tiles

    arrays = []  # With strides along the batch axes, and then as in `layout.STRIDES`.
    for name, view in zip(facts.arrays, (*call.inputs, *call.outputs), strict=True):
        own = [stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True)]
        strides = [0] * (len(key.shape) - len(own)) + own
        if name not in (*attention.EXTRAS, "d_scores"):
            strides[-3:] = strides[-2], strides[-3], view.strides[-1]
        arrays.append(strided(context, view, strides))
    words = [len(batch), key_heads, group, queries, keys]
    words.append(int(np.float64(attrs["scale"]).view(np.int64)))
    words.append(_ahead(facts, queries, group, keys))
    for address, steps in arrays:
        words += address, *steps[-3:]
    for axis in reversed(range(len(batch))):
        words += batch[axis], *(x.strides[axis] for x in arrays)

    def prepare(ranges: list[range], share: int) -> tuple[loader.Kernel, Iterable[int]]:
        scratch = context.scratch(share, facts.scratch_bytes(keys))
        return AttentionKernel(facts), [scratch, ranges[0].start, ranges[0].stop, pieces, *words]

    products = 2.5 if mode == layout.BACKWARD else 1
    cycles = tiles * rows * keys * (products * sum(widths) + 16) * query.dtype.itemsize / 128
    count = math.prod(batch) * key_heads * pieces
    return ranged_task((count,), prepare, cycles / max(pieces, 1))


def _is_lopsided(node: offered.Candidate) -> bool:
    """Whether a few queries meet many keys, or the reverse. A run-time length counts as many.

    Most of a tile or block would then be idle, so plain products are faster, and the scores are
    small. That does not hold with a cache, whose unused slots the kernel skips, or with groups.
    """
    few, many = sorted(x.shape[-3] or math.inf for x in node.inputs[:2])
    is_plain = node.attrs["group"] == 1 and "last" not in node.attrs["extras"]
    return bool(is_plain and few <= _FEW and many >= 4 * few)


for _op in _MODES:
    offered.offer(_op)(lambda node: None if _is_lopsided(node) else offered.Tiled(_task))
