"""A parameter server: some of the variables, their optimizer state and their accumulators.

The chief numbers the rounds, and sends every server the same gradients in the same order. Any
message may come twice, or late, and then changes nothing.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.compiler.passes.lower import Request
from numflow.distributed.setup import Job, Parts
from numflow.errors import UnavailableError
from numflow.ops.shape import indexing
from numflow.ops.stateful.state import Variable
from numflow.optimizers.optimizer import tensors_of
from numflow.runtime.accumulators.whole_means import WholeMeans
from numflow.runtime.engine import Engine

News = dict[str, Any]  # By name, a variable's value, or the indices and values of some rows.


class Server:
    """Its `version` is the number of the last load or update. One that has restarted has none."""

    def __init__(self, index: int) -> None:
        self._index = index
        self._version = self._round = -1
        self._added: set[int] = set()
        self._means: list[Array] = []
        self._squares: list[float] = []
        self._news: News = {}
        self._is_open = False

    def ping(self) -> None:
        """Answers once the process is up. `load` takes the answer, and so waits for it."""

    def load(self, job: Job, version: int, values: dict[str, Array], ping: None) -> None:
        if not self._is_open:
            self._open(job)
        if version > self._version:
            self._engine.store({x: values[x.name] for x in self._shard.state})
            self._version = self._round = version

    def check(self, version: int) -> None:
        if version != self._version:
            raise UnavailableError(f"Parameter server {self._index} has lost its variables.")

    def add(
        self, version: int, round_: int, worker: int, weights: list[float], gradients: list[Array]
    ) -> list[float]:
        """The last of a round gives the means' squared norms, if clipping needs them."""
        self.check(version)
        if round_ > self._round:  # Any round before it was given up.
            self._sums.clear()
            self._round, self._added, self._means, self._squares = round_, set(), [], []
        if round_ == self._round and worker not in self._added:
            self._sums.add(gradients, weights)
            self._added.add(worker)
            if len(self._added) == self._needed:
                self._means = self._sums.take()
                self._squares = self._squared_norms() if self._clips else []
        return self._squares

    def update(self, version: int, round_: int, rate: float, scale: float) -> News:
        """What the workers need of the result. Of a sparse update, that is the rows it touched."""
        if round_ != self._version:
            self.check(version)
            self._engine.run(self._shard.update, [*self._means, np.array(rate), np.array(scale)])
            self._version, self._news = round_, {w.name: self._new(w) for w in self._shard.given}
        return self._news

    def read(self, version: int, with_state: bool) -> News:
        self.check(version)
        wanted = self._shard.state if with_state else self._shard.given
        return {x.name: self._engine.device.read(x.name) for x in wanted}

    def close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._engine.close()

    def _open(self, job: Job) -> None:
        self._needed, parts = job.needed, Parts(job, 0)
        graph, shard = parts.graph, parts.shards[self._index]
        self._shard, self._clips = shard, parts.rule.clip_norm is not None
        self._sums = WholeMeans(shard.update.feeds[:-2])
        self._row_readers: dict[Variable, Request] = {}
        for w, at in shard.rows.items():
            indices = shard.update.feeds[at]
            rows = indexing.gather(w, indices * (indices >= 0))
            self._row_readers[w] = Request(graph, (rows,), (), (indices,))
        # The graph is this server's own, and it needs memory for no other server's variables.
        graph._state, graph._resources = [graph.global_step, *shard.state], {}
        for variable in graph._state:
            variable._initial = 0
        self._engine = Engine(graph, "cpu", job.threads, 0)
        self._is_open = True

    def _new(self, w: Variable) -> Any:
        if w not in self._row_readers:
            return self._engine.device.read(w.name)
        indices = self._means[self._shard.rows[w]]
        return indices, *self._engine.run(self._row_readers[w], [indices])

    def _squared_norms(self) -> list[float]:
        means, squares = iter(self._means), []
        for gradient in self._shard.given.values():
            if gradient is None:
                next(means)
            else:
                values = [next(means) for _ in tensors_of(gradient)][-1].reshape(-1)
                squares.append(float(np.einsum("i,i", values, values, dtype=np.float64)))
        return squares
