"""A parameter server: some of the variables, their optimizer state and their accumulators.

The chief numbers the rounds, and sends every server the same gradients in the same order. A message
that comes twice, or late, changes nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.distributed.job_spec import JobSpec
from numflow.distributed.split_graph import SplitGraph
from numflow.errors import UnavailableError
from numflow.graph.core import Variable
from numflow.ops.shape import indexing
from numflow.runtime.accumulators.gradient_means import GradientMeans
from numflow.runtime.engine import Engine

NewValues = dict[str, Any]  # By name, a variable's value, or the indices and values of some rows.


class Server:
    """The actor that holds one shard.

    Its version is the number of its last load or update. A server that has restarted has no
    version, and refuses calls until it is loaded again.
    """

    def __init__(self, index: int) -> None:
        self._index = index
        self._version = self._round = -1
        self._added: set[int] = set()  # The workers whose gradients this round has.
        self._means: list[Array] = []
        self._squared_norms: list[float] = []
        self._new_values: NewValues = {}
        self._applied: list[Array] = []
        self._is_open = False

    def ping(self) -> None:
        """Answers once the process is up. `load` takes the answer, and so waits for it."""

    def load(self, job: JobSpec, version: int, values: dict[str, Array], ping: None) -> None:
        """Replaces the shard's state. The first call also builds the graph."""
        if not self._is_open:
            self._open(job)
        if version > self._version:
            self._engine.state.store({x: values[x.name] for x in self._shard.state})
            self._version = self._round = version

    def check(self, version: int) -> None:
        """Raises `UnavailableError` unless the server has that version of its variables."""
        if version != self._version:
            raise UnavailableError(f"Parameter server {self._index} has lost its variables.")

    def add(
        self, version: int, round_: int, worker: int, weights: list[float], gradients: list[Array]
    ) -> list[float]:
        """Adds a worker's gradients.

        If the optimizer clips, the call that completes a round returns the means' squared norms.
        """
        self.check(version)
        if round_ > self._round:  # The chief has given up any earlier round.
            self._sums.clear()
            self._round, self._added, self._means, self._squared_norms = round_, set(), [], []
        if round_ == self._round and worker not in self._added:
            self._sums.add(gradients, weights)
            self._added.add(worker)
            if len(self._added) == self._needed:
                self._means = self._sums.take()
                places = self._shard.gradient_places if self._clips else ()
                self._squared_norms = [_squared_norm(self._means[i]) for i in places]
        return self._squared_norms

    def update(
        self, version: int, round_: int, squared_norm: float, settings: list[Array]
    ) -> NewValues:
        """Applies the round's means, and returns the new values: of a sparse update, only rows."""
        if round_ != self._version:
            self.check(version)
            feeds = [*self._means, *map(np.asarray, (squared_norm, *settings))]
            self._engine.run(self._shard.update, feeds)
            new_values = {w.name: self._new_value(w) for w in self._shard.variables}
            self._version, self._new_values, self._applied = round_, new_values, self._means
        return self._new_values

    def applied(self, version: int) -> list[Array]:
        """Returns the means of the latest update."""
        self.check(version)
        return self._applied

    def read(self, version: int, with_state: bool) -> NewValues:
        """Returns the whole variables and, `with_state`, the optimizer's state for them."""
        self.check(version)
        wanted = self._shard.state if with_state else self._shard.variables
        return {x.name: self._engine.state.read(x) for x in wanted}

    def close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._engine.close()

    def _open(self, job: JobSpec) -> None:
        self._needed, split = job.needed, SplitGraph(job, 0)
        graph, shard = split.graph, split.shards[self._index]
        self._shard, self._clips = shard, split.step.clips
        self._sums = GradientMeans(shard.means)
        self._row_readers: dict[Variable, Request] = {}
        for w, at in shard.index_places.items():
            indices = shard.means[at]
            rows = indexing.gather(w, indices * (indices >= 0))
            self._row_readers[w] = Request(graph, (rows,), (), (indices,))
        self._engine = Engine(graph, "cpu", job.threads, 0, only=shard.state)
        self._is_open = True

    def _new_value(self, w: Variable) -> Any:
        if w not in self._row_readers:
            return self._engine.state.read(w)
        indices = self._means[self._shard.index_places[w]]
        return indices, *self._engine.run(self._row_readers[w], [indices])


def _squared_norm(gradient: Array) -> float:
    values = gradient.reshape(-1)
    return float(np.einsum("i,i", values, values, dtype=np.float64))
