"""The rule that a run takes all of a batch from its feeds, or all of it from the dataset."""

from __future__ import annotations

from typing import NamedTuple

from numflow import _nest
from numflow.compiler.passes.prune import Pruned
from numflow.declarations.readers import datasets_in
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Tensor, operands
from numflow.graph.walk import ancestors


class MixedBatch(NamedTuple):
    """A batch of which a run reads some tensors from feeds, and others from the dataset."""

    dataset: str
    fed: list[Tensor]
    unfed: dict[Tensor, int]  # Each tensor's position in the batch.

    def error(self) -> InvalidArgumentError:
        fed = ", ".join(repr(x.name) for x in self.fed)
        unfed = ", ".join(f"{x.name!r} (the batch's tensor {i})" for x, i in self.unfed.items())
        return InvalidArgumentError(
            f"This run is fed {fed} in place of a batch of the dataset {self.dataset!r}, but also "
            f"reads the dataset's own batch, whose rows are other ones. Feed {unfed} too.\n"
            f"  built at {next(iter(self.unfed)).origin}"
        )


def mixed_batches(run: Pruned) -> list[MixedBatch]:
    """The batches that `run` reads only partly from its feeds."""
    if not run.fed:
        return []
    found, needed = [], set(run.nodes)
    for _, _, draw, batch in datasets_in(run.request.graph):
        columns = _nest.leaves(batch)
        unfed = {x: i for i, x in enumerate(columns) if x in needed and x not in run.fed}
        if unfed and (fed := [x for x in run.fed if x in needed and _has_rows(x, columns, unfed)]):
            found.append(MixedBatch(draw.attrs["path"], fed, unfed))
    return found


def _has_rows(x: Tensor, columns: list[Tensor], unfed: dict[Tensor, int]) -> bool:
    """Whether `x` stands for a batch's rows, as `images / 255` does, and not for a statistic."""
    sources = set(ancestors([x], operands)).intersection(columns)
    if x in sources or None in x.shape:
        return bool(sources)
    # Where the batch has a fixed shape, a slice of it has one too.
    is_slice = any(c in sources and None not in c.shape and x.ndim >= c.ndim for c in columns)
    return x.ndim > 0 and (is_slice or not sources.issubset(unfed))
