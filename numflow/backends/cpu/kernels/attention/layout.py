"""What an attention kernel is compiled for, and where it finds its arrays and scratch space.

A *problem* is one key head of one example. Its *rows* are the queries of all the heads that share
that key head, ordered by position and then by head. A *tile* is as many rows as fit some vectors,
and a *block* is up to `BLOCK` keys. Threads share a problem by its *pieces*.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from numflow._memory import round_up
from numflow.backends.cpu.llvm.builder import CACHE_LINE, WORD

BLOCK = 64
FORWARD, BACKWARD, SCORES = "forward", "backward", "scores"
KEYED = "key", "value", "d_key", "d_value"  # The arrays that have a row for each key.

# The table starts with these words. Each array's `STRIDES` follow. Then, for each batch axis from
# the last, come its size and each array's stride along it.
HEADER = (
    "scratch",  # The address of the word that holds the scratch space's address.
    "first",  # The share's pieces, numbered through all problems.
    "stop",
    "pieces",  # In each problem.
    "batch_axes",
    "key_heads",
    "group",
    "queries",
    "keys",
    "scale",  # The bits of a float64.
    "ahead",  # How many positions of the next problem to prefetch for each few keys of a block.
)
STRIDES = "first", "head", "position", "column"  # In bytes.


class Layout(NamedTuple):
    """The facts that decide an attention kernel's code.

    Attributes:
        mode: `FORWARD`, `BACKWARD`, or `SCORES` for the gradient of the scores.
        extras: The op's attribute of that name.
        rows: The rows of a tile.
        packs: Whether to copy a problem's keys and values to scratch space, where they are dense.
    """

    mode: str
    dtype: str
    key_width: int
    value_width: int
    extras: tuple[str, ...]
    rows: int
    packs: bool

    @property
    def arrays(self) -> tuple[str, ...]:
        """The names of the op's inputs and then of its results."""
        inputs, results = ("query", "key", "value"), ("result", "top", "total")
        if self.mode == FORWARD:
            return *inputs, *self.extras, *results
        made = ("d_query", "d_key", "d_value") if self.mode == BACKWARD else ("d_scores",)
        return *inputs, *results, "d_result", *self.extras, *made

    def row_bytes(self, width: int) -> int:
        """The bytes of a row in scratch space, which has room for whole vectors."""
        return round_up(width * np.dtype(self.dtype).itemsize, CACHE_LINE)

    def tile_offsets(self) -> dict[str, int]:
        """Where each part of the scratch space for one tile starts, and at "end" where they end.

        A part whose name ends in "_rows" has a dense row for each row of the tile. The others are
        transposed: each of their rows is some vectors, with a lane for each row of the tile.
        """
        width = max(self.key_width, self.value_width)
        sizes = dict.fromkeys(("scores", "pulls", "factors"), BLOCK)
        sizes |= dict.fromkeys(("query", "query_rows", "d_result", "d_result_rows", "sums"), width)
        sizes["spare_rows"] = max(width, BLOCK)
        offsets, end = {}, 0
        for name, size in sizes.items():
            offsets[name], end = end, end + self.rows * self.row_bytes(size)
        for name in _ROW_NUMBERS:
            offsets[name], end = end, end + round_up(self.rows * WORD, CACHE_LINE)
        return offsets | {"allowed": end, "end": end + BLOCK * WORD}

    def scratch_bytes(self, keys: int) -> int:
        """The size of the scratch space: a tile's, then the packed keys, values and gradients."""
        copies = 2 if self.mode == BACKWARD else self.packs
        key_bytes = self.row_bytes(self.key_width) + self.row_bytes(self.value_width)
        return self.tile_offsets()["end"] + copies * keys * key_bytes


# The parts that have one number for each row of a tile.
_ROW_NUMBERS = (
    *("position", "head", "last", "top", "total", "shrink", "mean"),
    *("rate", "stream_low", "stream_high", "counter_low", "counter_high"),
)
