"""What the caller asked for, and the parts that each process finds in the graph that it builds."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numflow as nf
from numflow.compiler.passes.lower import Pruned, Request
from numflow.declarations.training_ops import TrainingOps
from numflow.errors import FailedPreconditionError, InvalidArgumentError
from numflow.graph.build import apply
from numflow.graph.dtypes import INT64
from numflow.graph.node import Node, Operation, explain
from numflow.graph.tensor import Tensor, type_of
from numflow.ops import sources
from numflow.ops.stateful import running_averages, state
from numflow.ops.stateful.state import Variable
from numflow.optimizers import sparse
from numflow.optimizers.optimizer import Gradient, Pairs, tensors_of
from numflow.optimizers.rules import Rule
from numflow.optimizers.sync import SyncReplicas, placeholder_like, weights_of
from numflow.runtime import host_ops
from numflow.runtime.engine import Engine

Position = dict[str, Any]  # Where a worker is in its data and its random numbers, as JSON.
_CLAIM = "numflow.distributed"  # Marks a graph as taken. As a resource, it survives pickling.


class Job(NamedTuple):
    """The arguments of `train` that travel."""

    build: Callable[[int, int], Operation]
    worker_hooks: Callable[[int], Iterable[Any]] | None
    workers: int
    needed: int
    servers: int
    device: str
    threads: int
    timeout: float | None


class Shard:
    """What one server holds, and the run that updates it.

    Attributes:
        given: What a worker sends, for each variable in turn: a gradient, or a change to add.
        update: Its feeds are the means of those, the learning rate and the clipping's scale.
        state: All that it writes: the variables, and the optimizer's state for them.
        rows: For a variable with sparse gradients, the position of their indices among the feeds.
    """

    def __init__(
        self, rule: Rule, given: dict[Variable, Gradient | None], ticks: list[Node]
    ) -> None:
        self.given, graph = given, next(iter(given)).graph
        self.rows: dict[Variable, int] = {}
        rate, scale = nf.placeholder("float64", []), nf.placeholder("float64", [])
        clipping = None if rule.clip_norm is None else scale
        feeds: list[Tensor] = []
        effects = list(ticks)
        for w, gradient in given.items():
            mean = placeholder_like(w if gradient is None else gradient, w)
            if gradient is None:
                effects.append(w.assign_add(mean))
            elif isinstance(mean, Tensor):
                effects += rule._writes(mean, w, clipping, rate, None)
            else:
                self.rows[w] = len(feeds)
                effects += rule._writes(sparse.summed(mean, w), w, clipping, rate, None)
            feeds += tensors_of(mean)
        self.update = Request(graph, (), tuple(effects), (*feeds, rate, scale))
        self.state: list[Any] = list(Pruned(self.update).writes)


class Parts:
    """The graph of worker `index`, with its training step cut where the gradients are known.

    Attributes:
        compute: The workers' part. It draws a batch and advances the step, but trains nothing.
        terms, weights: The gradients that it computes, by term of the loss, and their weights.
        changed: The variables that it writes, such as BatchNorm's statistics.
        constants: The other variables that it reads and that no server holds, and the seed.
    """

    def __init__(self, job: Job, index: int) -> None:
        train = job.build(index, job.workers)
        sync, pairs = _optimizer_of(train, job)
        self.graph = graph = train.graph
        self.rule = rule = sync._optimizer
        with graph:
            self.terms = sync._terms(pairs, job.needed)
            self.weights, self.rate = weights_of(self.terms), rule._rate(graph)
            # The tick waits for the gradients, which makes computing them a training run.
            inputs = [graph.global_step, sources.scalar(1, INT64, graph)]
            controls = [self.weights, self.rate, *(x for term in self.terms for x in term.tensors)]
            tick = apply(state.ASSIGN_ADD, inputs, INT64, controls=controls, is_tick=True)
            state.note_training(graph, tick)
            self.compute = nf.group(tick, running_averages.updates_for(pairs))
            run = Pruned(Request(graph, (), (self.compute,)))
            self.changed: list[Any] = [x for x in run.writes if x is not graph.global_step]
            given: dict[Variable, Gradient | None] = {w: gradient for gradient, w in pairs}
            for x in self.changed:
                if x in given or x.dtype.kind != "f":
                    complaint = "is written by the loss; workers can average only untrained floats"
                    raise InvalidArgumentError(explain(x, complaint))
            given |= dict.fromkeys(self.changed)
            ticks = rule._count_update([w for _, w in pairs], None)  # Each server counts for all.
            self.shards = [
                Shard(rule, {w: given[w] for w in part}, ticks)
                for part in _by_size(given, job.servers)
            ]
        owner = sync if sync._applied else rule
        owner._applied.append((self.compute, pairs))  # So that NanGuard finds the gradients.
        if train in owner._losses:
            owner._losses[self.compute] = owner._losses[train]
        records = TrainingOps.of(graph).all
        records += [record._replace(op=self.compute) for record in records if record.op is train]
        self.nodes = set(run.nodes)
        held = {graph.global_step, *given}
        self.constants = [v for v in graph.variables if v in self.nodes and v not in held]
        self.constants.append(graph._seed_slot)
        self.counters = sorted((draw.inputs[0] for draw in run.advancing), key=lambda x: x.index)
        paths = {draw.attrs["path"] for draw in run.advancing}
        self._streams = [path for path in graph._resources if path in paths]

    def signature(self) -> list[str]:
        """What the graphs of all workers must agree on."""
        held = (
            f"{w.name} as {'sparse ' * (w in shard.rows)}{type_of(w)}"
            for shard in self.shards
            for w in shard.given
        )
        read = (f"{x.name} as {type_of(x)}" for x in (*self.constants, *self.counters))
        return [*held, *read, "no more variables"]

    def position(self, engine: Engine) -> Position:
        return {
            "counters": {x.name: int(engine.device.read(x.name)) for x in self.counters},
            "streams": {path: engine.resource(path).state_dict() for path in self._streams},
        }

    def go_to(self, engine: Engine, position: Position) -> None:
        engine.store({x: position["counters"][x.name] for x in self.counters})
        for path in self._streams:
            engine.resource(path).load_state_dict(position["streams"][path])


class _Retired(host_ops.Resource):
    """Takes the place of the group of threads that a `SyncReplicas` has declared."""

    _opens_with_session = False

    def _open(self, engine: Engine) -> _Retired:
        return self

    def step(self, *arguments: Any) -> bool:
        raise FailedPreconditionError("Only nf.distributed.train can run this, in this graph.")


def _optimizer_of(train: Any, job: Job) -> tuple[SyncReplicas, Pairs]:
    """The optimizer that made `train`, wrapped if it was not, and the gradients that it got."""
    optimizers = train.graph.optimizers if isinstance(train, Node) else []
    if optimizers and train.graph._resources.setdefault(_CLAIM, own := _Retired()) is not own:
        raise InvalidArgumentError(
            "build gave a graph that it has given before. Each call must make a new one, which "
            "reads that worker's shard of the data."
        )
    found = [(o, pairs) for o in optimizers for op, pairs in o._applied if op is train]
    if not found:
        raise InvalidArgumentError(
            f"build gave {train!r}, not the op of an optimizer's minimize or apply_gradients."
        )
    [(optimizer, pairs)] = found
    if Pruned(Request(train.graph, (), (train,))).advance == 0:
        raise InvalidArgumentError(explain(train, "must advance the global step, to count rounds"))
    if isinstance(optimizer, Rule):
        return SyncReplicas(optimizer, job.needed, job.workers), pairs
    if not isinstance(optimizer, SyncReplicas):
        complaint = f"comes from {type(optimizer).__name__}, but workers need a rule such as Adam"
        raise InvalidArgumentError(explain(train, complaint))
    if (optimizer._needed, optimizer._total) != (job.needed, job.workers):
        raise InvalidArgumentError(
            f"The graph's SyncReplicas takes {optimizer._needed} of {optimizer._total} gradients, "
            f"but workers and backup_workers make that {job.needed} of {job.workers}."
        )
    train.graph._resources[optimizer._join(train.graph)] = _Retired()
    return optimizer, pairs


def _by_size(variables: Iterable[Variable], count: int) -> list[list[Variable]]:
    """At most `count` parts. The largest variable that is left joins the lightest."""
    parts: list[list[Variable]] = [[] for _ in range(count)]
    loads = [0] * count
    for w in sorted(variables, key=_bytes, reverse=True):
        lightest = loads.index(min(loads))
        parts[lightest].append(w)
        loads[lightest] += _bytes(w)
    return [part for part in parts if part]


def _bytes(w: Variable) -> int:
    return math.prod(filter(None, w.shape)) * w.dtype.itemsize
