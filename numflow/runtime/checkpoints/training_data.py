"""Recognising a job's data, and carrying each dataset's position from a checkpoint to a session.

Datasets are named by number, so adding one may rename the others. A checkpoint therefore describes
each one, and a restore pairs them by content.
"""

from __future__ import annotations

import hashlib
import json
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from numflow import _nest
from numflow._memory import Array
from numflow.declarations.readers import datasets_in
from numflow.declarations.training import Trained
from numflow.declarations.training_ops import TrainingOps
from numflow.graph.core import Graph, Node, Tensor, contents
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.stateful import state

# The parts of a dataset's state. `ArraySource._row_numbers` says what they do.
ROLES = "counter", "key", "shift", "shifted_epoch"
_DIGEST_DIGITS = 16
_SAMPLE_BLOCKS, _BLOCK_BYTES = 256, 2**14
_WHOLE_MAPPED_BYTES, _WHOLE_OWNED_BYTES = 2**26, 2**30  # A larger array is only sampled.

# For each array by id: the array, the checksum of a sample, and that of the whole if it was read.
Checksums = dict[int, tuple[Array, int, int | None]]


class DataDescription(NamedTuple):
    """A dataset, or a constant that takes the place of one, as a checkpoint describes it.

    Attributes:
        path: The dataset's name in its graph; `None` for a constant.
        trains: Whether the model's updates depend on it.
        sample, whole: Digests of a sample of its arrays, and of all their bytes unless too large.
        shard: The first row and the stride.
        order: `None` if it is not shuffled, else the shuffle's own seed or "session".
        batch, steps: The batch size and the batches in an epoch; 0 for a stream or a constant.
    """

    path: str | None
    trains: bool
    sample: str
    whole: str | None
    shard: tuple[int, int] = (0, 1)
    order: int | str | None = None
    batch: int = 0
    steps: int = 0

    def has_rows_of(self, other: DataDescription) -> bool:
        """Whether the two have the same content, as far as their digests tell."""
        return self.sample == other.sample and (
            self.whole == other.whole or None in (self.whole, other.whole)
        )


def digest(value: Any) -> str:
    """Returns a short hash of a JSON value."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_DIGEST_DIGITS]


def slot_name(path: str, role: str = "counter") -> str:
    """Returns the name of a dataset's count of batches, or of another part of its state."""
    return f"numflow/counters/{path}" if role == "counter" else f"numflow/data/{path}/{role}"


def position_slots(draw: Tensor) -> list[Tensor]:
    """Returns the slots that hold a dataset's position. At the start, all of them are 0."""
    shift = slot_name(draw.attrs["path"], "shift")
    return [draw.inputs[0], *([draw.graph[shift]] if shift in draw.graph else [])]


def updates(graph: Graph) -> list[Node]:
    """Returns the ops that train the model: optimizers' ops, or else writes to its variables."""
    trained, bookkeeping = Trained.of(graph).nodes, contents(graph).bookkeeping
    gradient_sends = [node for node in trained if node.op.effect is Effect.SEND]
    applied = [training.op for training in TrainingOps.of(graph).all]
    writes = (x for x in trained if x.op.effect is Effect.WRITE and x.inputs[0] not in bookkeeping)
    return [*gradient_sends, *(applied or writes)]


def describe(graph: Graph, checksums: Checksums) -> list[DataDescription]:
    """Describes every dataset of `graph`, and the constants that hold its training data."""
    used, found = ancestors(updates(graph)), []
    draws = {node for node in used if node.op is state.DRAW}
    for _, source, draw, _ in datasets_in(graph):
        arrays, spec, order, batch = source.contents()
        digests = (digest(spec), None) if source.is_stream else _digests(arrays, checksums)
        path, shard = draw.attrs["path"], (source.shard.start, source.shard.step)
        steps = source.steps_per_epoch or 0
        found.append(DataDescription(path, draw in draws, *digests, shard, order, batch, steps))
    is_fed = any(x.op is sources.PLACEHOLDER and isinstance(x, Tensor) and x.shape for x in used)
    constants = _constants(graph, used)
    if is_fed or any(source.trains for source in found):
        # Then a constant is data only if a dataset may hold the numbers of its rows.
        read = (x.source.contents().arrays for x in datasets_in(graph) if x.draw in draws)
        own = [x for arrays in read for x in _nest.leaves(arrays)]
        lengths, ids = {len(x) for x in own if x.dtype.kind in "iu"}, {id(x) for x in own}
        constants = (x for x in constants if len(x) in lengths and id(x) not in ids)
    return found + [DataDescription(None, True, *_digests(x, checksums)) for x in constants]


def _constants(graph: Graph, used: list[Node]) -> Iterator[Array]:
    """Yields the arrays that the gradients depend on, and so no learning-rate schedule's table."""
    pairs = [pair for training in TrainingOps.of(graph).all for pair in training.gradients]
    gradients = [x for gradient, _ in pairs for x in _nest.leaves(gradient) if isinstance(x, Node)]
    for node in ancestors(gradients) if pairs else used:
        if node.op is sources.CONSTANT and node.source is None and node.attrs["value"].size > 1:
            yield node.attrs["value"]


def _digests(nest: Any, checksums: Checksums) -> tuple[str, str | None]:
    """Returns the digests of a sample of nested arrays and, unless too large, of all of them."""
    arrays = _nest.leaves(dict(sorted(nest.items(), key=str)) if isinstance(nest, dict) else nest)
    for array in arrays:
        if id(array) not in checksums:
            checksums[id(array)] = array, *_checksums(array)
    samples = [(x.dtype.name, x.shape, checksums[id(x)][1]) for x in arrays]
    # The labels beside a huge array are still read whole.
    small = [checksums[id(x)][2] for x in arrays if x.nbytes <= _WHOLE_MAPPED_BYTES]
    wholes = [checksums[id(x)][2] for x in arrays]
    return digest([samples, small]), None if None in wholes else digest(wholes)


def _checksums(array: Array) -> tuple[int, int | None]:
    """Returns the checksums of a sample of `array` and, unless it is too large, of all of it."""
    content, owner = array.reshape(-1).view(np.uint8), array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    limit = _WHOLE_OWNED_BYTES if owner.flags.owndata else _WHOLE_MAPPED_BYTES
    whole = zlib.crc32(content.data) if content.size <= limit else None
    if whole is not None and content.size <= _WHOLE_MAPPED_BYTES:
        return whole, whole
    sample = 0
    for block in range(_SAMPLE_BLOCKS):
        start = (content.size - _BLOCK_BYTES) * block // (_SAMPLE_BLOCKS - 1)
        sample = zlib.crc32(content[start : start + _BLOCK_BYTES].data, sample)
    return sample, whole


def pair_up(
    then: list[DataDescription], now: list[DataDescription], any_shard: bool
) -> list[tuple[DataDescription, DataDescription]]:
    """Pairs each of a checkpoint's sources with the present one that has its rows and order."""

    def alike(a: DataDescription, b: DataDescription) -> bool:
        is_same_use = (a.trains, a.order, a.path is None) == (b.trains, b.order, b.path is None)
        return is_same_use and a.has_rows_of(b) and (any_shard or a.shard == b.shard)

    pairs, left = [], list(then)
    for new in now:
        if candidates := [old for old in left if alike(old, new)]:
            # Copies of one dataset are paired by name if the names are unchanged, else in order.
            names = [{x.path for x in group if alike(x, new)} for group in (then, now)]
            named = [old for old in candidates if old.path == new.path and names[0] == names[1]]
            pairs.append((old := (named or candidates)[0], new))
            left.remove(old)
    return pairs


def position(
    old: DataDescription, new: DataDescription, arrays: Mapping[str, Array], rows: int
) -> dict[str, Array]:
    """Returns the slots with which `new`, of `rows` rows, goes on from where `old` had got."""
    assert old.path is not None
    assert new.path is not None
    stored = {r: int(arrays[name]) for r in ROLES if (name := slot_name(old.path, r)) in arrays}
    if old.steps and (old.batch, old.steps, old.shard) != (new.batch, new.steps, new.shard):
        epoch, index = divmod(stored["counter"], old.steps)
        row = index * old.batch + (stored["shift"] if stored["shifted_epoch"] == epoch else 0)
        if old.shard == new.shard:
            # The rest of the epoch is cut into batches from that row, and ends as any other does.
            drops_remainder = new.steps * new.batch < rows
            left = (rows - row) // new.batch if drops_remainder else -(-(rows - row) // new.batch)
            index = new.steps - left
            shift = row - index * new.batch if left else 0
        else:  # With another number of shards, go on from the batch that is as far into the epoch.
            index, shift = min(row * old.shard[1] // (new.batch * new.shard[1]), new.steps), 0
        stored |= {"counter": epoch * new.steps + index, "shift": shift, "shifted_epoch": epoch}
    return {slot_name(new.path, role): np.array(value, np.int64) for role, value in stored.items()}


def mapped_files(graph: Graph) -> Iterator[str]:
    """Yields the files behind the graph's memory-mapped datasets."""
    for dataset in datasets_in(graph):
        for array in _nest.leaves(dataset.source.contents().arrays):
            while isinstance(array, np.ndarray) and not getattr(array, "filename", None):
                array = array.base
            if isinstance(array, np.memmap):
                yield str(array.filename)
