"""`nf.cond` and `nf.while_loop`. Both are `while` nodes, which `scan_nodes.py` describes.

A branch of a `cond` is a loop of at most one step, whose carries are the results.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from numflow import _nest
from numflow._arguments import integer
from numflow.declarations.readers import Readers
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import checking, copy_with
from numflow.graph.core import Node, Tensor, operands, type_of
from numflow.graph.op import Kind
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import ancestors, explain, graph_of, predecessors
from numflow.ops import sources, stored
from numflow.ops.control import scan, scan_nodes
from numflow.ops.math import elementwise
from numflow.ops.shape import filling, indexing, slicing, views
from numflow.ops.stateful import running_averages, state

_NO_STATISTICS = "cannot update statistics in a loop, where no variable can be written"


def cond(
    predicate: Any,
    if_true: Callable[..., Any],
    if_false: Callable[..., Any],
    *operands: Any,
    name: str | None = None,
) -> Any:
    """`if_true(*operands)` if the scalar `predicate` is true, and else `if_false(*operands)`.

    Both functions are called once, to build the branches, but a run computes only the one that it
    takes. They may use any tensor, variable or layer. They return tensors, or lists, tuples and
    dicts of them, with the same nesting, dtypes and shapes.
    """
    with graph_of(_nest.leaves([predicate, operands])) as graph:
        with checking("cond", name):
            _require_functions(if_true, if_false)
            flag = _as_flag(predicate, "its predicate")
        operands = _nest.map_leaves(sources.as_tensor, operands)
        steps = sources.iota([1], graph)
        with running_averages.held_back() as samples:
            first = scan_nodes.Builder(steps, False, flag)
            taken = if_true(*_nest.map_leaves(sources.as_tensor, operands))
            second = scan_nodes.Builder(steps, False, ~flag)
            other = if_false(*operands)
        with checking("cond", name):
            pairs = _paired(taken, other, "its branches must agree, but give {} and {}")
        # A branch also gives what its batch norms have measured. They ignore the other's NaN.
        for _, result, sample, when in samples:
            sample = elementwise.where(when, sample, np.nan)
            nothing = views.broadcast_to(sources.scalar(np.nan, sample.dtype, graph), sample.shape)
            pairs.append((sample, nothing) if result.index < second.number else (nothing, sample))
        graph_of([flag, *(x for pair in pairs for x in pair)])
        values = _chosen(first, second, pairs)
        for (average, result, *_), x in zip(samples[::-1], values[::-1], strict=False):
            if x.scans:
                raise InvalidArgumentError(explain(result, _NO_STATISTICS))
            average.offer(result, x, True)
        return _nest.refill(taken, _named(values[: len(values) - len(samples)], name))


def _chosen(
    first: scan_nodes.Builder, second: scan_nodes.Builder, pairs: Sequence[tuple[Tensor, Tensor]]
) -> list[Tensor]:
    """Closes both branches, and gives the member of each pair whose branch runs.

    A tensor that one branch only passes on is the first value of the other's carry. That saves
    work, and lets the other branch update it in place.
    """

    def is_ready(x: Tensor, loop: scan_nodes.Builder) -> bool:
        while x.index > loop.number and x.op is views.BROADCAST_TO:
            x = x.inputs[0]
        return x.index < loop.number or x.op.kind is Kind.SOURCE

    values: dict[int, Tensor] = {}
    work: tuple[dict[int, Tensor], ...] = {}, {}
    for i, (a, b) in enumerate(pairs):
        if is_ready(b, second):
            values[i], work[0][i] = b, a
        elif is_ready(a, first):
            values[i], work[1][i] = a, b
        else:
            work[0][i], work[1][i] = a, b
    for loop, own in zip((first, second), work, strict=True):
        if own:
            results, carries = _enclosed(loop, [*own.values()]), {}
            for i, x in zip(own, results, strict=True):
                carries[i] = loop.carry(values[i] if i in values else filling.zeros_like(x))
                loop.nexts[carries[i]] = views.broadcast_to(x, sources.shape(carries[i]))
            checks = scan.step_checks(loop, results, "a branch of a cond; return the value")
            node = loop.close([], checks)
            values |= {i: scan_nodes.final(node, carry) for i, carry in carries.items()}
    return [values[i] for i in range(len(pairs))]


def while_loop(
    test: Callable[[Any], Any],
    body: Callable[[Any], Any],
    state: Any,
    *,
    max_steps: int | None = None,
    name: str | None = None,
) -> Any:
    """Repeats `state = body(state)` for as long as the scalar `test(state)` is true.

    Gives the last state. It is a tensor, or lists, tuples and dicts of them, and keeps its nesting,
    dtypes and shapes. `test` and `body` are called only to build the loop. They may use any tensor,
    variable or layer, and their random ops draw afresh at each step.

    Args:
        max_steps: After so many steps the loop stops without an error, even if `test` still holds.
            Only a loop with this limit has gradients, which need memory for so many states.
    """
    with graph_of(_nest.leaves(state)) as graph:
        state = _nest.map_leaves(sources.as_tensor, state)
        with checking("while_loop", name):
            _require_functions(test, body)
            limit = [] if max_steps is None else [integer("max_steps", max_steps)]
            if limit and limit[0] > stored.MAX_ELEMENTS:
                raise Mismatch("max_steps can be at most 2**40")

        def tested(state: Any) -> Tensor:
            answer = test(state)
            with checking("while_loop", name):
                return _as_flag(answer, "the result of its test")

        loop = scan_nodes.Builder(sources.iota(limit, graph), False, tested(state))
        state = _nest.map_leaves(loop.carry, state)
        carries = _nest.leaves(state)
        with running_averages.held_back() as samples:
            returned = body(_nest.refill(state, carries))  # A copy, which the body may change.
        if samples:
            raise InvalidArgumentError(explain(samples[0].result, _NO_STATISTICS))
        with checking("while_loop", name):
            complaint = "its body must return a state like the one it gets, but turns {} into {}"
            pairs = _paired(state, returned, complaint)
        nexts = [views.broadcast_to(new, sources.shape(old)) for old, new in pairs]
        results = [tested(_nest.refill(state, nexts)), *nexts]
        graph_of([loop.step, *results])
        results = _enclosed(loop, scan.drawing_afresh(loop, results))
        loop.nexts |= zip([loop.flag, *carries], results, strict=True)
        place = "a while_loop; keep the value in its state"
        node = loop.close([], scan.step_checks(loop, results, place))
        return _nest.refill(state, _named([scan_nodes.final(node, x) for x in carries], name))


def _named(results: list[Tensor], name: str | None) -> list[Tensor]:
    """`results`, under `name`, or under `<name>/0`, `<name>/1` and so on if there are several."""
    if len(results) == 1:
        return [sources.named(results[0], name)]
    return [sources.named(x, name and f"{name}/{i}") for i, x in enumerate(results)]


def _require_functions(*functions: Any) -> None:
    for function in functions:
        if not callable(function):
            raise Mismatch(f"it needs a function, not {function!r}")


def _as_flag(value: Any, what: str) -> Tensor:
    """`value` as a boolean scalar."""
    is_array = isinstance(value, Tensor | int | np.ndarray | np.generic)
    flag = sources.as_tensor(value) if is_array else None
    if flag is None or flag.dtype.kind == "f" or set(flag.shape) - {1}:
        shown = repr(value) if flag is None else type_of(flag)
        hint = "; see nf.any, nf.all and nf.where" if flag is not None and flag.ndim else ""
        raise Mismatch(f"{what} must be one boolean, not {shown}{hint}")
    return elementwise.cast(views.reshape(flag, ()), bool)


def _paired(a: Any, b: Any, complaint: str) -> list[tuple[Tensor, Tensor]]:
    """Pairs the leaves of two nests. A Python number takes the dtype of its partner, if it fits."""
    if isinstance(a, Mapping) and isinstance(b, Mapping) and a.keys() == b.keys():
        return [pair for key in a for pair in _paired(a[key], b[key], complaint)]
    if isinstance(a, list | tuple) and isinstance(b, list | tuple) and len(a) == len(b):
        return [pair for x, y in zip(a, b, strict=True) for pair in _paired(x, y, complaint)]
    if a is None and b is None:
        return []
    if all(isinstance(x, Tensor | int | float) for x in (a, b)):
        a, b = (
            x if isinstance(x, Tensor) else elementwise.promote("cond", a, b)[i]
            for i, x in enumerate((a, b))
        )
    a, b = _nest.map_leaves(sources.as_tensor, (a, b))
    if isinstance(a, Tensor) and isinstance(b, Tensor) and type_of(a) == type_of(b):
        return [(a, b)]
    shown = (str(_nest.map_leaves(type_of, x)).replace("'", "") for x in (a, b))
    raise Mismatch(complaint.format(*shown))


def _enclosed(loop: scan_nodes.Builder, results: list[Tensor]) -> list[Tensor]:
    """Rebuilds `results` so that all the work that was built for `loop` is inside it.

    A node that depends on no carry would otherwise be computed before the loop, even if the loop
    then made no step. So each of those nodes now reads its outer tensors through an `enter`.
    """
    reads = Readers.of(loop.step.graph).by_dataset.values()
    given = {*loop.firsts, *(x for read in reads for x in _nest.leaves(read.batch))}

    def is_built(x: Node) -> bool:
        is_input = x in given or x.op is state.DRAW or x.op.kind is Kind.HOST
        return x.index > loop.number and not is_input

    nodes = [*filter(is_built, ancestors(results, lambda x: predecessors(x) * is_built(x)))]
    own = {loop.number, *(x.attrs["scan"] for x in nodes if scan_nodes.is_loop(x))}
    copies: dict[Node, Any] = {}
    entered: dict[Tensor, Tensor] = {}

    def inside(old: Tensor) -> Tensor:
        x: Tensor = copies.get(old, old)
        if x.scans & own:
            return x
        if x not in entered:
            entered[x] = scan_nodes.enter(x, loop.step)
        return entered[x]

    for node in nodes:
        # Some ops need to see that an operand is a constant number, so those stay as they are.
        read = [x for x in operands(node) if x.ndim or x.op is not sources.CONSTANT]
        if not read and node.op.kind is not Kind.VIEW:
            read = [*operands(node)[:1]]
        changes: dict[Node, Tensor] = {x: inside(x) for x in read}
        if node.op is scan_nodes.STACKED:  # It must name the tensor that its scan now has.
            stacked = copies.get(node.inputs[1], node.inputs[1])
            changes[node.inputs[1]] = entered.get(stacked, stacked)
        changes |= {x: copies[x] for x in predecessors(node) if x in copies and x not in changes}
        if node.op is slicing.SLICE and (found := _taken(node, changes)) is not None:
            copies[node] = found
        elif any(new is not old for old, new in changes.items()):
            copies[node] = copy_with(node, changes)
    return [copies.get(x, x) for x in results]


def _taken(node: Node, changes: Mapping[Node, Tensor]) -> Tensor | None:
    """The slice `node` as a `take`, if it has an integer for an axis of run-time size.

    A slice is checked before the run, whichever branch that takes. A `take` is checked as it runs.
    """
    x, index = changes.get(node.inputs[0], node.inputs[0]), node.attrs["index"]
    axes = [axis for axis, i in enumerate(index) if isinstance(i, int) and x.shape[axis] is None]
    if not axes:
        return None
    with context.setting(context.SOURCE, node):
        for axis in reversed(axes):
            x = indexing.take(x, index[axis], axis)
        rest = tuple(entry for axis, entry in enumerate(index) if axis not in axes)
        return slicing.sliced(x, rest)
