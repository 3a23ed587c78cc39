"""The graph that each process builds, divided into the workers' part and each server's shard."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request
from numflow.declarations.resources import Resources
from numflow.distributed.job_spec import JobSpec
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Operation, Tensor, Variable, contents, type_of
from numflow.graph.walk import explain
from numflow.ops import sources
from numflow.optimizers.contribution import tensors_of
from numflow.optimizers.split_step import SplitStep, fixed_training_op, has_been_split
from numflow.runtime.engine import Engine

Position = dict[str, Any]  # Where a worker is in its data and its random numbers, as JSON.


class Shard:
    """The variables that one server holds, and the run that updates them.

    Attributes:
        variables: A worker sends a gradient for each of these that the optimizer trains, and for
            each of the others a change to add.
        means: The placeholders for the means of what the workers send.
        update: The run that applies the means. Its feeds are `means` and then the step's `feeds`.
        state: All that `update` writes: the variables, and the optimizer's state for them.
        gradient_places: The positions in `means` of the gradients' values.
        index_places: For a variable with a sparse gradient, the position in `means` of its indices.
    """

    def __init__(self, step: SplitStep, variables: list[Variable]) -> None:
        self.variables = variables
        self.means: list[Tensor] = []
        self.gradient_places: list[int] = []
        self.index_places: dict[Variable, int] = {}
        effects = list(step.counting)
        for w in variables:
            if w in step.updates:
                mean, writes = step.updates[w]
                if not isinstance(mean, Tensor):
                    self.index_places[w] = len(self.means)
                self.means += tensors_of(mean)
                self.gradient_places.append(len(self.means) - 1)
                effects += writes
            else:
                self.means.append(change := sources.placeholder(w.dtype, w.shape))
                effects.append(w.assign_add(change))
        self.update = Request(variables[0].graph, (), tuple(effects), (*self.means, *step.feeds))
        self.state: list[Any] = list(Pruned(self.update).writes)


class SplitGraph:
    """The graph of worker `index`, with its training step cut where the gradients are known.

    Attributes:
        step: The two halves of the training step.
        changed: The variables that computing the gradients writes, such as BatchNorm's statistics.
        shards: What each server holds of the trained and the changed variables.
        nodes: What computing the gradients needs.
        constants: The variables among `nodes` that no step writes, and the seed.
        counters: The counters of the datasets and random ops that a step advances.
    """

    def __init__(self, job: JobSpec, index: int) -> None:
        self.step = step = _split(job.build(index, job.workers), job)
        self.graph = graph = step.compute.graph
        run = Pruned(Request(graph, (), (step.compute,)))
        own = {graph.global_step, *step.contribution.own_variables()}
        self.changed: list[Any] = [x for x in run.writes if x not in own]
        for x in self.changed:
            if x in step.updates or x.dtype.kind != "f":
                complaint = "is written by the loss; workers can average only untrained floats"
                raise InvalidArgumentError(explain(x, complaint))
        held = [*step.updates, *self.changed]
        with graph:
            self.shards = [Shard(step, part) for part in _by_size(held, job.servers)]
        self.nodes = set(run.nodes)
        read_only = self.nodes.difference(own, held)
        self.constants = [
            *(v for v in graph.variables if v in read_only),
            contents(graph).seed_slot,
        ]
        self.counters = sorted((draw.inputs[0] for draw in run.advancing), key=lambda x: x.index)
        paths = {draw.attrs["path"] for draw in run.advancing}
        self._streams = [path for path in Resources.of(graph).by_path if path in paths]

    def signature(self) -> list[str]:
        """Describes what the graphs of all workers must agree on."""
        held = (
            f"{w.name} as {'sparse ' * (w in shard.index_places)}{type_of(w)}"
            for shard in self.shards
            for w in shard.variables
        )
        read = (f"{x.name} as {type_of(x)}" for x in (*self.constants, *self.counters))
        return [*held, *read, "no more variables"]

    def position(self, engine: Engine) -> Position:
        """Reads where `engine` is in its data and its random numbers."""
        return {
            "counters": {x.name: int(engine.state.read(x)) for x in self.counters},
            "streams": {path: engine.resource(path).state_dict() for path in self._streams},
        }

    def go_to(self, engine: Engine, position: Position) -> None:
        """Moves `engine` to a position between two steps, where no micro-batch is held."""
        counters = {x: position["counters"][x.name] for x in self.counters}
        engine.state.store(counters | dict.fromkeys(self.step.window_totals, 0))
        for path in self._streams:
            engine.resource(path).load_state_dict(position["streams"][path])


def _split(train: Any, job: JobSpec) -> SplitStep:
    """Checks the op that `build` gave, and cuts it."""
    training = fixed_training_op(train) if isinstance(train, Operation) else None
    if training is None:
        raise InvalidArgumentError(
            f"build gave {train!r}, not the op of an optimizer's minimize or apply_gradients."
        )
    if not training.gradients:
        raise InvalidArgumentError(explain(train, "trains no variable, since all are frozen"))
    if has_been_split(train.graph):
        raise InvalidArgumentError(
            "build gave a graph that it has given before. Each call must make a new one, which "
            "reads that worker's shard of the data."
        )
    if Pruned(Request(train.graph, (), (train,))).advance == 0:
        raise InvalidArgumentError(explain(train, "must advance the global step, to count rounds"))
    return SplitStep(training, job.needed, job.workers)


def _by_size(variables: Iterable[Variable], count: int) -> list[list[Variable]]:
    """Divides `variables` into at most `count` parts: the largest one left joins the lightest."""
    parts: list[list[Variable]] = [[] for _ in range(count)]
    loads = [0] * count
    for w in sorted(variables, key=_bytes, reverse=True):
        lightest = loads.index(min(loads))
        parts[lightest].append(w)
        loads[lightest] += _bytes(w)
    return [part for part in parts if part]


def _bytes(w: Variable) -> int:
    return math.prod(filter(None, w.shape)) * w.dtype.itemsize
