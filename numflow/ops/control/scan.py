"""`nf.scan`: a loop over the rows of tensors. `transforms/scan_gradient.py` has its gradient."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from numflow import _nest
from numflow._arguments import integer
from numflow.declarations.readers import Readers
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import checking, error_context, substitute
from numflow.graph.core import Node, Tensor, operands, type_of
from numflow.graph.op import Effect, Kind
from numflow.graph.shapes import Mismatch
from numflow.graph.walk import ancestors, explain, graph_of
from numflow.ops import sources
from numflow.ops.control import scan_nodes
from numflow.ops.control.custom_gradient import CUSTOM_GRADIENT, RULE
from numflow.ops.control.recomputing import REMAT
from numflow.ops.linalg import matmul
from numflow.ops.math import elementwise
from numflow.ops.shape import indexing, views
from numflow.ops.stateful import hashing, state

_WIDENING = 4  # How much wider than a recurrent weight, or its input, a stacked tensor may be.


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    initial: Any,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    name: str | None = None,
) -> tuple[Any, Any]:
    """Runs `carry, y = step(carry, x)` for each row `x` of `xs`. Gives `(carry, the ys stacked)`.

    The carry, `xs` and `y` are tensors, `None`, or lists, tuples and dicts of them. The carry keeps
    its nesting, dtypes and shapes. `step` is called once, to build the loop; it may use any tensor,
    variable or layer, and its random ops draw afresh at each step.

    Args:
        length: The number of steps, if there are no `xs`.
        reverse: Starts from the last row. Each `y` stays in the row of its `x`.
    """
    graph = graph_of(_nest.leaves([initial, xs]))
    with graph:
        initial, xs = _nest.map_leaves(sources.as_tensor, (initial, xs))
        with checking("scan", name, *_nest.leaves(xs)):
            if not callable(step):
                raise Mismatch(f"its first argument must be a function, not {step!r}")
            size = _length(_nest.leaves(xs), length)
        loop = scan_nodes.Builder(sources.iota([size], graph), bool(reverse))
        carry = _nest.map_leaves(loop.carry, initial)
        carries = _nest.leaves(carry)
        rows = _nest.map_leaves(lambda x: loop.row(_sized(x, size, *sources.shape(x)[1:])), xs)
        returned = step(carry, rows)
        try:
            if not isinstance(returned, tuple | list) or len(returned) != 2:
                raise Mismatch(f"must return (carry, y), not {returned!r}")
            new, y = _nest.map_leaves(sources.as_tensor, returned)
            nexts = _matched(_nest.refill(initial, carries), new)
        except Mismatch as reason:
            raise InvalidArgumentError(
                error_context("The step of scan", name)(str(reason))
            ) from None
        results = [*nexts, *_nest.leaves(y)]
        graph_of([loop.step, *results])
        results = drawing_afresh(loop, results)
        results = _with_input_products_outside(loop, results)
        loop.nexts |= zip(carries, results, strict=False)
        outputs = results[len(nexts) :]
        node = loop.close(outputs, step_checks(loop, results), name)
        return (
            _nest.refill(initial, (scan_nodes.final(node, carry) for carry in carries)),
            _nest.refill(y, (scan_nodes.stacked(node, output) for output in outputs)),
        )


def _length(xs: list[Tensor], length: int | None) -> int | Tensor:
    if any(not x.ndim for x in xs):
        raise Mismatch("a scalar has no rows to go through")
    known = {x.shape[0] for x in xs} | {None if length is None else integer("length", length)}
    if len(sizes := sorted(size for size in known if size is not None)) > 1:
        raise Mismatch(f"the lengths differ: {sizes}")
    if not sizes and not xs:
        raise Mismatch("it needs xs or a length")
    return sizes[0] if sizes else sources.size_of(xs[0], 0)


def _sized(x: Tensor, *sizes: int | Tensor) -> Tensor:
    """Returns `x`, and fails the run unless its run-time sizes equal `sizes`."""
    return views.broadcast_to(x, sizes)


def _matched(old: Any, new: Any) -> list[Tensor]:
    """Matches the returned carries `new` to `old`, and lists them. A dict may be in any order."""
    if isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() == new.keys():
        return [x for key in old for x in _matched(old[key], new[key])]
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        return [x for pair in zip(old, new, strict=True) for x in _matched(*pair)]
    if old is None and new is None:
        return []
    if isinstance(old, Tensor) and isinstance(new, Tensor) and type_of(old) == type_of(new):
        return [_sized(new, *sources.shape(old))]
    got, gave = (str(_nest.map_leaves(type_of, x)).replace("'", "") for x in (old, new))
    raise Mismatch(f"must return a carry like the one that it gets, but turns {got} into {gave}")


def _made_in(
    loop: scan_nodes.Builder, results: Sequence[Tensor], rules: bool = False
) -> list[Node]:
    """The nodes that the step built and that its results need, or with `rules` their gradients."""

    def edges(node: Node) -> list[Node]:
        inputs = node.inputs if rules and node.op in (CUSTOM_GRADIENT, RULE) else operands(node)
        return [x for x in inputs + node.controls if x.index > loop.number]

    return [node for node in ancestors(results, edges) if node.index > loop.number]


def widest_stack(step: Iterable[Node]) -> int:
    """The longest rows that are worth stacking to move a product out of a recurrence.

    `step` are the nodes of a step. The result is 0 if they hold no product that needs a carry.
    """
    widths, recurrent = [0], set[Node]()
    for x in sorted(step, key=lambda x: x.index):
        is_state = x.op is scan_nodes.CARRY and x.attrs["number"] > 0
        if isinstance(x, Tensor) and (is_state or not recurrent.isdisjoint(operands(x))):
            recurrent.add(x)
            if x.op is matmul.MATMUL:
                widths += (size or 0 for size in x.inputs[1].shape[-2:])
    return _WIDENING * max(widths)


def _with_input_products_outside(loop: scan_nodes.Builder, results: list[Tensor]) -> list[Tensor]:
    """Rebuilds `results` so that the rows of `xs` are multiplied by a weight all at once.

    The product is stored for all steps, so it may not be much larger than `xs`.
    """
    nodes, own = _made_in(loop, results, rules=True), loop.step.scans
    if any(x.op in (CUSTOM_GRADIENT, RULE, REMAT) or x.op.kind is Kind.LOOP for x in nodes):
        return results
    widest, changes = widest_stack(nodes), {}
    for y in nodes:
        if isinstance(y, Tensor) and y.op is matmul.MATMUL and y.ndim == 2:
            (x, weights), is_vector = y.inputs, False
            if x.op is views.RESHAPE and x.shape == (1, *x.inputs[0].shape):
                x, is_vector = x.inputs[0], True
            is_row = x.op is indexing.GATHER and x.inputs[1] is loop.step
            depth, width = (size or 0 for size in weights.shape)
            is_narrow = 0 < width <= min(widest, _WIDENING * depth)
            if is_row and is_narrow and not own <= weights.scans:
                with context.setting(context.SOURCE, y):
                    row = loop.row(x.inputs[0] @ weights)
                    changes[y] = views.expand_dims(row, 0) if is_vector else row
    return substitute(results, changes, lambda node: node.index > loop.number)


def _has_effect(node: Node) -> bool:
    if node.op.kind is Kind.HOST:  # Except a stream's batch, which is the same at every step.
        return not any(x.op is state.DRAW for x in node.inputs)
    return node.op.effect in (Effect.WRITE, Effect.READ_POSITION)


def step_checks(
    loop: scan_nodes.Builder,
    results: Sequence[Tensor],
    place: str = "the step of a scan; keep the value in the carry",
) -> list[Tensor]:
    """The step's `nf.check`s, as tensors. Raises, naming the `place`, at any other effect."""
    checks, nodes = [], _made_in(loop, results)
    inner = {node.attrs["scan"] for node in nodes if scan_nodes.is_loop(node)}
    for node in nodes:
        if node.op is state.CHECK and not node.scans & inner:
            text = node.attrs["message"].rstrip(".").replace("{", "{{").replace("}", "}}")
            with context.setting(context.SOURCE, node):
                checks.append(elementwise.require(node.inputs[0], f"failed: {text}"))
        elif _has_effect(node):
            raise InvalidArgumentError(explain(node, f"cannot be in {place}"))
    return checks


def drawing_afresh(loop: scan_nodes.Builder, results: list[Tensor]) -> list[Tensor]:
    """Rebuilds `results` with the step's number in the key of each random op of the step."""
    batches = Readers.of(loop.step.graph).draws
    nodes = _made_in(loop, results, rules=True)
    draws = [x for x in nodes if isinstance(x, Tensor) and x.op is state.DRAW]
    changes = {draw: hashing.mix(draw, loop.count) for draw in draws if draw not in batches}
    return substitute(results, changes, lambda node: node.index > loop.number)
