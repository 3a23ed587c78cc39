"""The rules for writing variables: which writes one run may combine, and what they store.

A *tick* is an `assign_add` of 1 with which an optimizer counts a step. However many ticks of one
variable a run has, they add 1 in all.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from numflow.compiler.passes.expand import PrimitiveGraph, copy
from numflow.errors import InvalidArgumentError
from numflow.graph.build import apply
from numflow.graph.core import Node, Tensor
from numflow.graph.dtypes import INT64
from numflow.graph.op import Effect, Kind
from numflow.graph.walk import label
from numflow.ops import sources
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing, updates
from numflow.ops.stateful import state


class Write(NamedTuple):
    """A store into a variable, in the compiler's graph.

    Attributes:
        value: A map or a put, so that its kernel can store straight into the variable.
        when: An int64 flag that is 1 in the runs that write. `None` means every run.
    """

    variable: Tensor
    value: Tensor
    when: Tensor | None


def by_variable(nodes: Iterable[Node]) -> dict[Tensor, list[Node]]:
    """The writes among `nodes`, for each variable. Raises if two of them cannot be combined."""
    found: dict[Tensor, list[Node]] = {}
    for node in nodes:
        if node.op.effect is Effect.WRITE:
            found.setdefault(node.inputs[0], []).append(node)
    for variable, writes in found.items():  # If the user writes a counter, its ticks are dropped.
        found[variable] = [node for node in writes if not _is_tick(node)] or writes
    for variable, (first, *others) in found.items():
        for other in others:
            if {first.op, other.op} != {state.ASSIGN_ADD}:
                raise InvalidArgumentError(
                    f"The variable {variable.name!r} is written twice in one run; only "
                    f"assign_add can be repeated.\n  by {label(first)} at {first.origin}"
                    f"\n  by {label(other)} at {other.origin}"
                )
    return found


def most_added(writes: Sequence[Node], fed: Container[Tensor]) -> int | None:
    """The most that `writes` add to their integer variable, or `None` if that is not known."""
    if writes and _is_tick(writes[0]):
        return 1
    total = 0
    for write in writes:
        amount = write.inputs[1]
        is_known = amount.op is sources.CONSTANT and amount not in fed
        if write.op is state.ASSIGN or not is_known or amount.attrs["value"] < 0:
            return None
        total += int(amount.attrs["value"])
    return total


def lower(graph: PrimitiveGraph, writes: Sequence[Node], values: Mapping[Node, Tensor]) -> Write:
    """One store for all the `writes` of a variable. `values` are the lowered tensors."""
    first, variable = writes[0], writes[0].inputs[0]
    if first.op is state.ASSIGN_ROWS:
        slot = graph.slot(variable)
        rows, indices, *predicate = (values[x] for x in first.inputs[1:])
        value = indexing.put(graph.temporary(rows), graph.temporary(indices), slot)
        return Write(slot, value, predicate[0].astype(INT64) if predicate else None)
    inputs = {node: [values[x] for x in node.inputs] for node in writes}
    when = None
    # A single write, or a set of ticks, is skipped altogether when no predicate holds. Several
    # other writes are always computed, and each predicate selects the old or the new value.
    if len(writes) == 1 or _is_tick(first):
        predicates = [given[2] for given in inputs.values() if len(given) > 2]
        if len(predicates) == len(writes):
            when = functools.reduce(operator.or_, predicates).astype(INT64)
        inputs = {first: inputs[first][:2]}
    value = values[variable]
    for node, given in inputs.items():
        value = new_value(value, node, given)
    slot = graph.slot(variable)
    if value.op is updates.UPDATE and value.inputs[2] is slot:  # Only what changes is written.
        given = [*map(graph.temporary, value.inputs[:2]), slot]
        return Write(slot, apply(indexing.PUT, given, slot.dtype, **value.attrs), when)
    return Write(slot, value if value.op.kind is Kind.MAP else copy(value), when)


def new_value(old: Tensor, write: Node, inputs: Sequence[Tensor]) -> Tensor:
    """What a variable that holds `old` holds after `write`, whose lowered inputs are `inputs`."""
    _, amount, *predicate = inputs
    new = amount if write.op is state.ASSIGN else old + amount
    return elementwise.where(predicate[0], new, old) if predicate else new


def _is_tick(write: Node) -> bool:
    return "is_tick" in write.attrs
