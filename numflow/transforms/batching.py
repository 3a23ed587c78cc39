"""Batching, the transformation behind `nf.vmap`: rebuilds one example's nodes for a whole batch.

An op's `batch` rule says how. Without a rule, or if it returns `None`, these are the defaults:

1. A map or an elementwise composite broadcasts.
2. A composite is expanded, and its expansion is batched. The result keeps the op's own gradient.
3. Any other op runs in a scan over the examples.
"""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

from numflow.declarations.readers import Readers
from numflow.errors import InvalidArgumentError
from numflow.graph import context
from numflow.graph.build import apply, substitute
from numflow.graph.core import Graph, Node, Operation, Tensor, contents, operands, scans_of
from numflow.graph.op import Effect, Kind, Op
from numflow.graph.walk import ancestors, explain, predecessors
from numflow.ops import batching, sources
from numflow.ops.batching import Batch
from numflow.ops.control import recomputing, scan, scan_nodes
from numflow.ops.control.custom_gradient import CUSTOM_GRADIENT, INCOMING, RULE
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import views
from numflow.ops.stateful import hashing, state
from numflow.transforms import while_batching


def _refuse_escape(_: Tensor) -> NoReturn:
    complaint = (
        "has another value for each example of a vmap or member of an Ensemble, and was used "
        "outside it; to use a tensor outside, return it"
    )
    raise InvalidArgumentError(explain(context.SOURCE.get(), complaint))


# The stand-in for one row of its input. Batching leaves no use of it, so no run can need it.
EXAMPLE = Op(
    "example",
    Kind.SOURCE,
    lambda x: x[1:],
    reads=0,
    expand=_refuse_escape,
    scans=lambda y: scans_of(y.inputs),
)


class Batcher:
    """One vmap. Trace a function on stand-ins from `example`, and pass its results to `rebuild`.

    Random ops that are made after the batcher draw independently for each example.
    """

    def __init__(self, graph: Graph, size: int | Tensor) -> None:
        self._graph, self._size = graph, size
        self._first = self._floor = contents(graph).reserve_index()
        self._new: dict[Node, Any] = {}  # For each node that changes, the one that replaces it.
        self._batched: set[Node] = set()  # Those whose replacements have the batch axis.
        self._repeated: dict[Tensor, Tensor] = {}

    def example(self, x: Tensor) -> Tensor:
        """A stand-in for one row of `x`. A run fails unless `x` has a row for each example."""
        if (size := self._size) is not x.shape[0]:
            x = views.broadcast_to(x, (size, *sources.shape(x)[1:]))
        self.adopt(stand_in := apply(EXAMPLE, [x], x.dtype))
        return stand_in

    def adopt(self, stand_in: Tensor) -> None:
        """Makes an `EXAMPLE` node, which may be older than the batcher, one of its stand-ins."""
        self._new[stand_in] = stand_in.inputs[0]
        self._batched.add(stand_in)
        self._floor = min(self._floor, stand_in.index)

    def shared(self, x: Tensor) -> Tensor:
        """Returns `x`, which examples may then read as it is, whatever it was computed from."""
        self._new[x] = x
        return x

    def is_batched(self, x: Node) -> bool:
        """Whether `x`, which has been rebuilt, differs between the examples."""
        return x in self._batched

    def result(self, x: Node) -> Any:
        """What replaces `x`, which has been rebuilt. It has the batch axis only if `is_batched`."""
        return self._new.get(x, x)

    def full(self, x: Tensor) -> Tensor:
        """`result(x)`, with the batch axis in any case."""
        if x not in self._batched and x not in self._repeated:
            self._repeated[x] = batching.repeated(self.result(x), self._size)
        return self.result(x) if x in self._batched else self._repeated[x]

    def rebuild(self, roots: Iterable[Node]) -> None:
        """Builds `roots` for the whole batch."""

        def is_open(x: Node) -> bool:
            return x.index > self._floor and x not in self._new

        found = ancestors(roots, lambda x: predecessors(x) if is_open(x) else ())
        nodes = [x for x in found if is_open(x)]
        datasets = Readers.of(self._graph).draws
        draws = {x for x in nodes if x.op is state.DRAW and x.index > self._first} - datasets
        users: dict[Node, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            for x, user in _flows(node):
                users[x].append(user)
        seeds = [*draws, *(x for x in found if x in self._batched)]
        self._batched.update(ancestors(seeds, users.__getitem__))
        for node in (x for x in nodes if x not in self._new):
            with self._graph, context.setting(context.SOURCE, node):
                if node in draws:
                    self._new[node] = hashing.mix(node, sources.iota([self._size], self._graph))
                elif node.op is scan_nodes.WHILE and self.is_batched(_flag(node)):
                    results = [x for x in nodes if x.inputs and x.inputs[0] is node]
                    self._new |= while_batching.rebuild(self, node, results)
                elif node in self._batched or any(x in self._new for x in predecessors(node)):
                    self._new[node] = self._rebuilt(node)

    def _inputs(self, node: Node) -> list[Tensor]:
        """The replacements of the inputs of `node`. Shape inputs keep the shape of one example."""
        count = len(operands(node))
        return [
            batching.one_example(self._new[x])
            if i >= count and x in self._batched
            else self.result(x)
            for i, x in enumerate(node.inputs)
        ]

    def _rebuilt(self, node: Node) -> Node:
        op, controls = node.op, tuple(map(self.result, node.controls))
        is_batched = node in self._batched
        if op in (state.ASSIGN, state.ASSIGN_ADD) and node.inputs[0] in self._batched:
            return state.write(op, self.result(node.inputs[0]), self.full(node.inputs[1]))
        if is_batched and (op.kind is Kind.HOST or op.effect is Effect.WRITE):
            complaint = (
                "cannot take a value that differs between the examples of a vmap; return the "
                "value, and use it outside"
            )
            raise InvalidArgumentError(explain(node, complaint))
        if not isinstance(node, Tensor):  # A check holds if it does for all examples.
            inputs = tuple(self._inputs(node))
            return contents(self._graph).add(Operation(op, inputs, node.attrs, controls))
        if scan_nodes.is_loop(node):
            return self._scan(node)
        if not is_batched:
            return apply(op, self._inputs(node), node.dtype, controls=controls, **node.attrs)
        if op in (scan_nodes.CARRY, INCOMING):
            return apply(op, [self.full(node.inputs[0])], node.dtype, **node.attrs)
        if op in (scan_nodes.FINAL, scan_nodes.STACKED):
            result = apply(op, [*map(self.result, node.inputs)], node.dtype)
            return result if op is scan_nodes.FINAL else views.swapaxes(result, 0, 1)
        if op is recomputing.REMAT:
            return apply(op, [*map(self.result, node.inputs)], node.dtype, **node.attrs)
        if op is CUSTOM_GRADIENT:
            return self._custom_gradient(node)
        count = len(operands(node))
        mask = tuple(i < count and x in self._batched for i, x in enumerate(node.inputs))
        b = Batch(node, tuple(self._inputs(node)), mask, self._size)
        if op.batch and (found := op.batch(b)) is not None:
            return found  # type: ignore[no-any-return]
        if op.kind is Kind.MAP or op.elementwise:
            aligned = [*map(b.aligned, range(len(mask)))]
            return apply(op, aligned, node.dtype, controls=controls, **node.attrs)
        if op.kind is Kind.COMPOSITE and (found := self._expanded(b)) is not None:
            return found
        return _in_turn(b)

    def _expanded(self, b: Batch) -> Tensor | None:
        """Batches a composite's expansion, and gives that the composite's gradient."""
        y = b.y
        if y.op.expand is None or (expansion := y.op.expand(*y.inputs, **y.attrs)) is None:
            return None
        self.rebuild([expansion])
        value = self.full(expansion)
        if y.dtype.kind != "f":
            return value
        if y.op.grad is None:
            return elementwise.stop_gradient(value)
        return _with_gradient(value, b.inputs, y.op, y.attrs, (b.is_batched,))

    def _scan(self, node: Tensor) -> Tensor:
        """A loop whose steps each take the whole batch."""
        old = scan_nodes.parts(node)
        ends = (
            self.full(x) if carry in self._batched else self.result(x)
            for xs in (old.firsts, old.nexts)
            for carry, x in zip(old.carries, xs, strict=True)
        )
        others = map(self.result, (*old.checks, *old.outputs))
        inputs = [*map(self.result, (old.steps, *old.carries)), *ends, *others]
        return apply(node.op, inputs, node.dtype, **node.attrs)

    def _custom_gradient(self, node: Tensor) -> Tensor:
        y, *xs, rule = node.inputs
        value, inputs = self.full(y), [*map(self.result, xs)]
        if rule.op is _GRADIENT_OF:
            op, attrs, masks = (rule.attrs[key] for key in ("of", "settings", "masks"))
            mask = tuple(map(self.is_batched, xs))
            return _with_gradient(value, inputs, op, attrs, (mask, *masks))
        dxs = []
        for i, dx in zip(rule.attrs["given"], rule.inputs[1:], strict=True):
            # Autodiff sums over the leading axes that a gradient has beyond those of its input.
            extra = range(1, 1 + dx.ndim - xs[i].ndim)
            dxs.append(reductions.sum(self.full(dx), extra) if extra else self.full(dx))
        rule = apply(RULE, [self.result(rule.inputs[0]), *dxs], rule.dtype, **rule.attrs)
        return apply(CUSTOM_GRADIENT, [value, *inputs, rule], node.dtype, **node.attrs)


def _flag(loop: Node) -> Tensor:
    return scan_nodes.parts(loop).carries[1]


def _flows(node: Node) -> Iterator[tuple[Node, Node]]:
    """Yields pairs of nodes, of which the second differs between examples if the first does."""
    if scan_nodes.is_loop(node):
        loop = scan_nodes.parts(node)
        yield from zip(loop.firsts + loop.nexts, loop.carries * 2, strict=True)
        if node.op is scan_nodes.WHILE:  # If the flag or the count differs, so does all the state.
            yield from itertools.product(loop.carries[1:3], loop.carries[1:])
    elif node.op in (scan_nodes.FINAL, scan_nodes.STACKED):
        yield node.inputs[1], node
    else:
        yield from ((x, node) for x in operands(node))
    if node.op is CUSTOM_GRADIENT and (rule := node.inputs[-1]).op is RULE:
        yield node, rule.inputs[0]
        yield from ((dx, node) for dx in rule.inputs[1:])


def _in_turn(b: Batch) -> Tensor:
    """Applies the op to one example after another."""

    def step(_: None, rows: Mapping[int, Tensor]) -> tuple[None, Tensor]:
        return None, b.apply([rows.get(i, x) for i, x in enumerate(b.inputs)])

    batched = {i: x for i, x in enumerate(b.inputs) if b.is_batched[i]}
    return scan.scan(step, None, batched)[1]  # type: ignore[no-any-return]


def map_rows(
    function: Callable[..., Sequence[Tensor | None]], xs: Sequence[Tensor], mask: Sequence[bool]
) -> list[Tensor | None]:
    """Stacks the results of `function` for each row of the members of `xs` that `mask` selects."""
    first = xs[list(mask).index(True)]
    batcher = Batcher(first.graph, sources.shape(first)[0])
    pairs = zip(xs, mask, strict=True)
    results = function(*(batcher.example(x) if is_batched else x for x, is_batched in pairs))
    batcher.rebuild(y for y in results if y is not None)
    return [None if y is None else batcher.full(y) for y in results]


def _batched_gradient(dy: Tensor, node: Tensor, i: int) -> Tensor | None:
    """The gradient for input `i` of a result of `_with_gradient`: the op's own, batched."""
    _, *xs, rule = node.inputs
    op, attrs, masks = (rule.attrs[key] for key in ("of", "settings", "masks"))

    def gradient(depth: int, dy: Tensor, y: Tensor, *xs: Tensor) -> list[Tensor | None]:
        if depth < len(masks):
            mask = True, True, *masks[depth]
            [dx] = map_rows(lambda *row: gradient(depth + 1, *row), [dy, y, *xs], mask)
        else:
            own = apply(op, xs, y.dtype, **attrs)
            if i > len(operands(own)) or (dx := op.grad(dy, own, i - 1)) is None:
                return [None]
            [dx] = substitute([dx], {own: y}, lambda x: x.index > own.index)
        return [None if dx is None else reductions.sum_to(dx, xs[i - 1])]

    return gradient(0, dy, node, *xs)[0] if i else None


# A `custom_gradient`'s rule that stands for the gradient of the op `of`, with the attributes
# `settings`. `masks` says for each vmap, outermost first, which of the op's inputs it batches.
# This rule is built on demand, since an op's gradient may use the op.
_GRADIENT_OF = Op("gradient_of", Kind.SOURCE, lambda **attrs: (), grad=_batched_gradient)


def _with_gradient(
    value: Tensor,
    inputs: Sequence[Tensor],
    op: Op,
    attrs: Mapping[str, Any],
    masks: tuple[tuple[bool, ...], ...],
) -> Tensor:
    """`value`, which is `op` of a batch of `inputs`, with the gradient of `op`."""
    rule = apply(
        _GRADIENT_OF, [], value.dtype, graph=value.graph, of=op, settings=attrs, masks=masks
    )
    return apply(CUSTOM_GRADIENT, [value, *inputs, rule], value.dtype, arguments=len(inputs))
