"""Pruning: finds the nodes that a run needs, and the effects that they have."""

from __future__ import annotations

import functools

from numflow.compiler.passes import writes
from numflow.compiler.request import Request, SideUpdate
from numflow.declarations.readers import Readers
from numflow.declarations.training import Trained
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Node
from numflow.graph.op import Effect
from numflow.graph.walk import ancestors, copied_from, explain
from numflow.ops import sources
from numflow.ops.control import recomputing
from numflow.ops.stateful import state


class Pruned:
    """The part of the user's graph that a request needs.

    Attributes:
        fed: The position of each fed tensor among the request's feeds.
        nodes: The nodes that are needed for a value, an effect or a run-time size.
        running: The nodes that are needed for a value or an effect, and are not fed.
        writes: For each variable, the ops that write it.
        gradient_sends: The host ops that train, as by giving a gradient to an accumulator.
        trains: Whether the run sends a gradient, or writes anything but the totals of metrics.
        advancing: The draws whose own counters the run advances.
        side: What the run does to the side counters. A draw that is neither there nor in
            `advancing` repeats its last number.
    """

    def __init__(self, request: Request) -> None:
        self.request = request
        self.fed = {tensor: number for number, tensor in enumerate(request.feeds)}
        for tensor in request.feeds:
            if tensor in Readers.of(request.graph).row_nodes:
                raise InvalidArgumentError(explain(tensor, "is inside a dataset; feed the batch"))
        roots = [*request.fetches, *request.targets]
        self._stream_ends: set[Node] = set()
        running = ancestors(roots, self._runs)
        self.nodes = self._with_shape_inputs(running)
        if ends := self._find_stream_ends():
            self._stream_ends = ends
            self.nodes = ancestors(roots, self.needs)
        self.running = [node for node in running if node not in self.fed]
        if self.fed:
            self._refuse_feeds_of_copies()
        effects = [] if request.dry else self.running
        self.writes = writes.by_variable(effects)
        self.gradient_sends = [x for x in effects if x.op.effect is Effect.SEND]
        self._training = [*self.gradient_sends]
        self._training += (
            x for v, xs in self.writes.items() if not state.only_measures(v) for x in xs
        )
        self.trains = bool(self._training)
        self.advancing, self.side = set(request.draws or ()), request.side or SideUpdate()
        if request.draws is None and not request.dry:
            self.advancing = self._find_advancing()
            self.side = self._find_side_update()

    @functools.cached_property
    def numbers(self) -> dict[Node, int]:
        """The number by which a plan knows each node that the compiler may read, in order."""
        nodes = self.nodes
        if self.fed:  # Batch sizes are computed before the feeds are known.
            sizes = [x for x in nodes if x.op is sources.BATCH_RANGE and x not in self.fed]
            nodes = ancestors([*nodes, *ancestors(sizes)], lambda node: ())
        unique = dict.fromkeys([self.request.graph.global_step, *nodes])
        return dict(zip(unique, range(len(unique)), strict=True))

    @property
    def advance(self) -> int | None:
        """The most that the run adds to the global step, or `None` if that is not known."""
        if any(node.attrs.get("sets_step") for node in self.gradient_sends):
            return None
        return writes.most_added(self.writes.get(self.request.graph.global_step, []), self.fed)

    def needs(self, node: Node) -> tuple[Node, ...]:
        """The nodes whose values, effects or run-time sizes `node` needs in this run."""
        if node in self.fed:
            return ()
        if node.op.reads is None:
            return node.inputs + node.controls
        shape_inputs = (x for x in node.inputs if None in x.shape or node.op is sources.BATCH_RANGE)
        stream_ends = (x for x in node.inputs if x in self._stream_ends)
        return (*self._runs(node), *shape_inputs, *stream_ends)

    def _refuse_feeds_of_copies(self) -> None:
        """Raises if the run has a copy of a fed tensor, which the feed would not reach."""
        for node in self.running:
            copied = [copied_from(node)] if node.scans else []
            if node.op is recomputing.BARRIER:
                copied += (x for x in self.fed if recomputing.is_recomputed(x, node))
            for x in filter(self.fed.__contains__, copied):
                complaint = (
                    "cannot be fed, because a cond, while_loop, remat or LBFGS has copied it"
                )
                raise InvalidArgumentError(explain(x, complaint))

    def _runs(self, node: Node) -> tuple[Node, ...]:
        return () if node in self.fed else node.inputs[: node.op.reads] + node.controls

    def _with_shape_inputs(self, running: list[Node]) -> list[Node]:
        """All that `running` needs. Usually that is nothing more, which saves a second walk."""
        known = set(running)
        needed = (x for node in running if node.op.reads is not None for x in self.needs(node))
        return running if known.issuperset(needed) else ancestors(running, self.needs)

    def _find_stream_ends(self) -> set[Node]:
        """The flags that say whether a stream ends, for the streams that the run reads anyway."""
        ends = (x for n in self.nodes if n.op.effect is Effect.READ_POSITION for x in n.inputs)
        return {x for x in ends if x in self.fed or x.inputs[0] in set(self.nodes)}

    def _find_advancing(self) -> set[Node]:
        """Finds the draws that advance. One that training uses advances only in runs that train."""
        trained = Trained.of(self.request.graph).nodes
        draws = [node for node in self.nodes if node.op.effect is Effect.DRAW]
        trained_now = set(ancestors(self._training if draws else (), self.needs))
        return {node for node in draws if node in trained_now or node not in trained}

    def _find_side_update(self) -> SideUpdate:
        """Decides what the run does to the side counters. Nodes that hooks add do not count."""
        request, own = self.request, set(self.running)
        if request.own:
            roots = (*request.fetches[: request.own[0]], *request.targets[: request.own[1]])
            own.intersection_update(ancestors(roots, self._runs))
        idle = set(Trained.of(request.graph).draws) - self.advancing
        if not own.isdisjoint(self._training):
            steps = self.writes.get(request.graph.global_step, [])
            always_steps = bool(self.advance) and any(len(write.inputs) == 2 for write in steps)
            return SideUpdate(resets=bool(idle) and not always_steps and not request.by_hook)
        # A hook that only reads sees the last training draw. Its loops and metrics must move on.
        is_hooks_read = request.by_hook and request.fetches and not self.writes
        return SideUpdate(frozenset(() if is_hooks_read else idle & own))
