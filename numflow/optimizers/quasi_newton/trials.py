"""Evaluates a loss at a trial point, where a failed check only says that the step was too far."""

from __future__ import annotations

import functools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from numflow.graph import context
from numflow.graph.build import apply, copy_with, substitute
from numflow.graph.core import Node, Tensor, contents
from numflow.graph.dtypes import BOOL
from numflow.graph.walk import ancestors, predecessors
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.math import reductions, scalars
from numflow.ops.stateful import state


def at_trial(roots: Sequence[Tensor], trial: Mapping[Tensor, Tensor]) -> tuple[list[Any], Tensor]:
    """`roots` with the values `trial` for the variables, and whether all their checks hold there.

    Those checks no longer fail the run. That is safe, since kernels go on after a failure anyway.
    """
    graph = roots[0].graph
    first = contents(graph).reserve_index()
    roots = substitute(roots, trial, lambda node: True)
    new: dict[Node, Any] = {}
    passed: dict[Node, Tensor] = {}  # For each check and loop, a scalar that says whether it held.
    true = sources.scalar(True, BOOL, graph)

    def is_open(x: Node) -> bool:
        return x not in trial_values and (x.index > first or bool(x.scans))

    trial_values = set[Node](trial.values())
    for node in filter(is_open, ancestors(roots, lambda x: predecessors(x) * is_open(x))):
        with context.setting(context.SOURCE, node):
            if node.op in (scalars.REQUIRE, state.CHECK):
                new[node] = new.get(node.inputs[0], node.inputs[0])
                passed[node] = reductions.all(new[node])
            elif any(x in new for x in predecessors(node)):
                new[node] = copy_with(node, new)
            if scan_nodes.is_loop(node) and (own := _in_steps(node, passed)):
                new[node], passed[node] = _carrying(new[node], _all(own), true)
    outer = frozenset[int]().union(*(x.scans for x in trial_values))
    held = _all([true, *(x for x in passed.values() if x.scans <= outer)])
    return [new.get(x, x) for x in roots], held


def _all(flags: Sequence[Tensor]) -> Tensor:
    return functools.reduce(operator.and_, flags)


def _in_steps(loop: Node, passed: Mapping[Node, Tensor]) -> list[Tensor]:
    """The members of `passed` that belong to the steps of `loop`, and to no inner loop."""
    body = ancestors(loop.inputs, lambda x: predecessors(x) * bool(x.scans - loop.scans))
    found = (passed[x] for x in body if x in passed)
    return [x for x in found if x.scans - loop.scans == {loop.attrs["scan"]}]


def _carrying(loop: Tensor, holds: Tensor, true: Tensor) -> tuple[Tensor, Tensor]:
    """`loop` with a carry for whether `holds` was true at each step, and its last value."""
    old, number = scan_nodes.parts(loop), loop.attrs["scan"]
    carry = apply(scan_nodes.CARRY, [true], BOOL, scan=number, number=len(old.carries))
    nexts = [*old.nexts, carry & holds]
    if loop.op is scan_nodes.WHILE:  # A failure ends it, as it would have.
        nexts[1] &= holds
    inputs = [old.steps, *old.carries, carry, *old.firsts, true, *nexts, *old.checks, *old.outputs]
    loop = apply(loop.op, inputs, loop.dtype, **{**loop.attrs, "carries": len(nexts)})
    return loop, scan_nodes.final(loop, carry)
