"""Splits a run at its host ops, which Python carries out between native parts.

The first part makes every draw, and computes all that depends on a draw but on no host op. Later
parts are fed the values that they need from the first, and the host ops' results. They read
variables again, since a host op may have waited for an update. Only the last part writes variables.

A run that takes the next batches of streams, and has no other host op, is not split. Its host ops
come first, and one native part does all the rest.
"""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from numflow.compiler.passes.prune import Pruned
from numflow.compiler.request import Request, SideUpdate
from numflow.graph.core import Node, Tensor
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.control import scan_nodes


class Part(NamedTuple):
    """One part of a split run: a native run, and then some host ops.

    Attributes:
        request: The native run, or `None` if it would have nothing to do.
        unread: The feeds of `request` that are only control inputs, so their values do not matter.
        calls: The host ops.
        ahead: The draws whose numbers the host ops get from their counters, before any is drawn.
    """

    request: Request | None
    unread: frozenset[Node]
    calls: tuple[Tensor, ...]
    ahead: tuple[Tensor, ...] = ()


def cut(request: Request, waits: Callable[[Node], bool]) -> list[Part]:
    """The parts of a run in order, or none if it has no host op. `waits` says which ops block."""
    run = Pruned(request)
    unfed = (x for x in run.nodes if isinstance(x, Tensor) and x not in run.fed)
    hosts = dict.fromkeys(x for x in unfed if x.op.kind is Kind.HOST)
    if not hosts:
        return []
    advancing = run.advancing.difference(run.fed)
    if all(len(x.inputs) == 1 and x.inputs[0] in advancing and not x.controls for x in hosts):
        return _reading_ahead(run, tuple(hosts))
    follows: dict[Node, set[Node]] = {}  # The nearest host ops that each node needs.
    drawn: set[Node] = set()
    # A training op that has been rebuilt is older than its controls.
    for node in graphlib.TopologicalSorter({x: run.needs(x) for x in run.nodes}).static_order():
        needed = run.needs(node)
        follows[node] = set().union(*({x} if x in hosts else follows[x] for x in needed))
        if node.op.effect in (Effect.DRAW, Effect.READ_POSITION) or not drawn.isdisjoint(needed):
            drawn.add(node)
    batches = _in_batches(hosts, follows, waits)
    after: dict[Node, int] = {x: number for number, batch in enumerate(batches, 1) for x in batch}
    level = {node: max((after[x] for x in follows[node]), default=0) for node in run.nodes}

    inputs = (x for host in hosts for x in host.inputs if x not in run.fed)
    wanted = [*request.fetches, *(x for x in inputs if x.op is not sources.CONSTANT)]
    wanted = [x for x in wanted if x not in hosts]
    controls = (*request.targets, *(x for node in run.running for x in node.controls))
    others = [x for x in run.running if x.op.kind is Kind.EFFECT and x.op.effect is Effect.CHECK]
    others += [x for x in controls if x.op.kind not in (Kind.EFFECT, Kind.HOST)]
    early = {x for x in drawn if isinstance(x, Tensor) and not level[x]}
    early = {x for x in early if x not in hosts and x.op.effect is not Effect.WRITE}
    # A scan runs whole in one part, and has its own checks.
    early = {x for x in early if not x.scans and not scan_nodes.is_loop(x)}
    others = [x for x in others if not x.scans]

    parts: list[Part] = []
    carried: list[Tensor] = []
    for number in reversed(range(len(batches) + 1)):
        fetches = [x for x in wanted if level[x] == number]
        targets: list[Node] = [x for x in others if level[x] == number]
        is_last = number == len(batches)
        if is_last:
            targets += (write for writes in run.writes.values() for write in writes)
        if number == 0:
            fetches += carried
            targets += sorted(run.advancing | run.side.draws, key=lambda draw: draw.index)
        given = {*run.fed, *hosts, *(early if number else ())}
        feeds, unread = _frontier(run, [*fetches, *targets], given)
        carried += (x for x in feeds if number and x in early)
        draws = frozenset(() if number else run.advancing)
        side = SideUpdate(frozenset(() if number else run.side.draws), is_last and run.side.resets)
        native = Request(
            request.graph,
            tuple(dict.fromkeys(fetches)),
            tuple(dict.fromkeys(targets)),
            feeds,
            request.dry or not is_last,
            draws,
            side,
            request.by_hook,
        )
        calls = () if is_last else batches[number]
        parts.append(Part(native if fetches or targets or side.resets else None, unread, calls))
    return parts[::-1]


def _reading_ahead(run: Pruned, hosts: tuple[Tensor, ...]) -> list[Part]:
    """The parts of a run whose host ops need only the numbers of draws that the run advances."""
    request, draws = run.request, tuple(dict.fromkeys(x.inputs[0] for x in hosts))
    native = request._replace(
        targets=(*request.targets, *draws),
        feeds=(*request.feeds, *hosts),
        draws=frozenset(run.advancing),
        side=run.side,
        own=None,
    )
    return [Part(None, frozenset(), hosts, draws), Part(native, frozenset(), ())]


def _in_batches(
    hosts: Collection[Tensor], follows: dict[Node, set[Node]], waits: Callable[[Node], bool]
) -> list[tuple[Tensor, ...]]:
    """Groups the host ops into batches that need no native run in between.

    An op that waits comes as late as it can, because what it waits for may be in the same run.
    """
    batches: list[tuple[Tensor, ...]] = []
    done: set[Node] = set()
    while ready := [x for x in hosts if x not in done and follows[x] <= done]:
        batches.append(tuple(x for x in ready if not waits(x)) or (ready[0],))
        done.update(batches[-1])
    return batches


def _frontier(
    run: Pruned, roots: Iterable[Node], given: set[Node]
) -> tuple[tuple[Tensor, ...], frozenset[Node]]:
    """The tensors of `given` that `roots` need, and those of them that are only control inputs."""
    reached = ancestors(roots, lambda node: () if node in given else run.needs(node))
    feeds = tuple(x for x in reached if x in given and isinstance(x, Tensor))
    read = {*roots, *(x for node in reached if node not in given for x in node.inputs)}
    return feeds, frozenset(x for x in feeds if x not in read)
