"""Finds the weight of a mean in a graph, so that means of unequal batches can be averaged again.

A mean is recognised by its form: a sum divided by a sum of weights, as `nn.weighted_mean` builds
it, or by run-time sizes, as `mean` does. It keeps its weight when it is scaled, and when a term
that reads no batch, such as a penalty on the variables, is added to it. A `cond` has the weight of
the branch that it takes.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

import numpy as np

from numflow.declarations.readers import Readers
from numflow.errors import InvalidArgumentError
from numflow.graph.build import apply, substitute
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.dtypes import FLOAT64
from numflow.graph.op import Kind
from numflow.graph.walk import ancestors, explain
from numflow.ops import sources
from numflow.ops.control import conditional, recomputing, scan_nodes
from numflow.ops.math import elementwise, reductions, scalars
from numflow.ops.shape import filling, views
from numflow.ops.stateful import state

# Ops that pass on the value of their one operand.
_COPIES = (
    scalars.CAST,
    views.RESHAPE,
    sources.IDENTITY,
    elementwise.STOP_GRADIENT,
    state.AFTER,
    recomputing.REMAT,
    scan_nodes.ENTER,
)
# Ops that keep a divisor from being 0, when all other operands are constants.
_GUARDS = scalars.ADD, scalars.MAXIMUM, scalars.WHERE
_SCALINGS = scalars.NEGATIVE, scalars.MULTIPLY, scalars.DIVIDE
_LINEAR = *_COPIES, *_SCALINGS, scalars.ADD, scalars.SUBTRACT
_PRODUCTS = scalars.CAST, scalars.MULTIPLY, scan_nodes.ENTER


class Term(NamedTuple):
    """A scalar, and its weight among the values that it has in other runs, if that is known."""

    value: Tensor
    weight: Tensor | None


def terms(x: Tensor) -> list[Term]:
    """Splits the scalar `x` into terms that add up to it, each with its own averaging weight.

    There are several only if `x` adds means whose weights differ.
    """
    found = _Means([x])
    if len(found.weights) < 2:
        return [Term(x, next(iter(found.weights.values()), None))]
    return [Term(part, found.weights.get(group)) for group, part in found.split().items()]


def weights_of(losses: list[Tensor]) -> list[Tensor | None]:
    """The distinct weights of the means in the scalars `losses`; `None` for an unknown weight."""
    return list(_Means(losses).weights.values())


class _Means:
    """The reductions of a batch that the scalars `roots` are computed from, grouped by weight.

    Attributes:
        weights: For each group, its weight. The key of a group of weighted means is their total
            weight, and the key of a group of plain means is its first mean. `None` is the key of
            the first group of plain means, which all other reductions join. A `cond` whose
            weight is known is a group of its own.
    """

    def __init__(self, roots: list[Tensor]) -> None:
        self._nodes = [n for n in ancestors(roots, _scalar_operands) if isinstance(n, Tensor)]
        leaves = [node for node in self._nodes if not _scalar_operands(node)]
        from_data = _from_data(roots)
        # Any tensor may be fed, so where nothing reads a batch, each mean may stand for one.
        leaves = [n for n in leaves if n in from_data] or [n for n in leaves if _is_mean(n)]
        self.weights: dict[Tensor | None, Tensor | None] = {}
        self._groups: dict[Tensor, Tensor | None] = {}
        plain: list[Tensor] = []  # The first mean of each group of plain ones.
        for leaf in leaves:
            group = weight = None
            if (total := _total_weight(leaf)) is not None:
                known = (t for t in self.weights if t is not None and _are_equal(t, total))
                group = next(known, total)
                weight = views.reshape(group, ())
            elif (weight := _weight_of_cond(leaf)) is not None:
                group = leaf
            elif sizes := _count(leaf):
                if (first := next((x for x in plain if _count_alike(x, leaf)), leaf)) is leaf:
                    plain.append(leaf)
                if first is not plain[0]:
                    group, weight = first, functools.reduce(operator.mul, sizes)
            self._groups[leaf], self.weights[group] = group, weight
        counts = [_count(leaf) for leaf in leaves if self._groups[leaf] is None]
        if counts and all(counts):
            self.weights[None] = functools.reduce(operator.mul, counts[-1])

    def split(self) -> dict[Tensor | None, Tensor]:
        """Each group's part of the last root. Parts not linear in the means go to group `None`."""
        shares = {leaf: {group: leaf} for leaf, group in self._groups.items()}
        for node in self._nodes:
            given = [shares[x] for x in _scalar_operands(node) if x in shares]
            if len(groups := dict.fromkeys(group for share in given for group in share)) == 1:
                shares[node] = dict.fromkeys(groups, node)
            elif groups and node.op in (scalars.ADD, scalars.SUBTRACT):
                a, b = (shares.get(x, {next(iter(groups)): x}) for x in node.inputs)
                b = b if node.op is scalars.ADD else {group: -x for group, x in b.items()}
                shares[node] = a | b | {group: a[group] + b[group] for group in a if group in b}
            elif groups and node.op.kind is Kind.JOIN:
                pieces = [(shares.get(x, {next(iter(groups)): x}), x) for x in node.inputs]
                shares[node] = {
                    group: _with_inputs(
                        node, [p.get(group, filling.zeros_like(x)) for p, x in pieces]
                    )
                    for group in groups
                }
            elif len(given) == 1 and _is_linear(node, node.inputs[0] in shares):
                shares[node] = {
                    group: _with_inputs(node, [part if x in shares else x for x in node.inputs])
                    for group, part in given[0].items()
                }
            elif groups:
                shares[node] = {None: node}
        return shares[self._nodes[-1]]


def _is_branch(x: Tensor) -> bool:
    """Whether `x` is a result of a branch of a `cond`: a loop that never changes its flag."""
    if x.op is not scan_nodes.FINAL or x.inputs[0].op is not scan_nodes.WHILE:
        return False
    loop = scan_nodes.parts(x.inputs[0])
    return loop.nexts[1] is loop.carries[1]


def _weight_of_cond(x: Tensor) -> Tensor | None:
    """The weight of the branch that `x` comes from, or `None` if the batch size will do.

    A branch that gives a constant, as for a batch without tokens, has the weight 0.
    """
    loops, values, rest = [], [], x
    while _is_branch(rest):  # Its first value is the result if it is not taken.
        loops.append(loop := scan_nodes.parts(rest.inputs[0]))
        values.append(loop.nexts[number := rest.inputs[1].attrs["number"]])
        rest = loop.firsts[number]
    found = [_Means([value]).weights for value in (*values, rest)] if loops else []
    pairs = (pair for weights in found for pair in weights.items())
    if all(group is None and (w is None or w.op is sources.SIZE) for group, w in pairs):
        return None
    weights: list[Tensor] = []
    for value, own in zip((*values, rest), found, strict=True):
        is_constant = _is_constant(value)
        [weight, *others] = (
            [sources.scalar(0, FLOAT64, x.graph)] if is_constant else [*own.values(), None]
        )
        if weight is None or len(others) > 1:
            complaint = (
                "is a cond of means with several or unknown weights, so it cannot be averaged over "
                "batches. Return each mean from the cond by itself and add them outside, or give "
                "the weight"
            )
            raise InvalidArgumentError(explain(x, complaint))
        weights.append(weight.astype(FLOAT64))
    for loop in reversed(loops):
        other, inner = weights.pop(), weights.pop()
        taken = functools.partial(_outside, loop, inner)
        weights.append(
            conditional.cond(loop.firsts[1], taken, functools.partial(elementwise.identity, other))
        )
    return weights[0]


def _is_constant(x: Tensor) -> bool:
    return all(node.op is sources.CONSTANT or node.inputs for node in ancestors([x], operands))


def _outside(branch: scan_nodes.Parts, x: Tensor) -> Tensor:
    """A copy of the tensor `x` of a `branch`, which reads the outer tensors themselves."""
    step = branch.carries[0]

    def is_inside(node: Node) -> bool:
        return step.attrs["scan"] in node.scans

    nodes = ancestors([x], lambda node: node.inputs * is_inside(node))
    entered = [n for n in nodes if n.op is scan_nodes.ENTER and n.inputs[1] is step]
    changes = {n: n.inputs[0] for n in entered if isinstance(n, Tensor)}
    return substitute([x], changes, is_inside)[0]


def _is_linear(node: Tensor, in_first_input: bool) -> bool:
    ops = *_COPIES, *_SCALINGS, reductions.SUM
    return node.op in ops and (in_first_input or node.op is scalars.MULTIPLY)


def _with_inputs(node: Tensor, inputs: list[Tensor]) -> Tensor:
    return apply(node.op, inputs, node.dtype, controls=node.controls, **node.attrs)


def _is_scalar(x: Tensor) -> bool:
    return all(size == 1 for size in x.shape)


def _scalar_operands(node: Node) -> tuple[Tensor, ...]:
    """The operands of arithmetic on scalars, stacked or not. A mean or other reduction has none."""
    xs = operands(node)
    if node.op.kind is Kind.LOOP or (isinstance(node, Tensor) and _is_mean(node)):
        return ()
    stacked = (y for x in xs for y in (operands(x) if x.op.kind is Kind.JOIN else (x,)))
    return xs if all(map(_is_scalar, stacked)) else ()


def _batches_in(roots: list[Tensor]) -> list[Node]:
    """The ancestors that are a dataset's draw or a fed array. A fed scalar is only a setting."""
    draws = Readers.of(roots[0].graph).draws

    def is_fed(node: Node) -> bool:
        is_input = node.op is sources.PLACEHOLDER or node.op.kind is Kind.HOST
        return is_input and isinstance(node, Tensor) and not _is_scalar(node)

    return [node for node in ancestors(roots, operands) if node in draws or is_fed(node)]


def _from_data(roots: list[Tensor]) -> set[Node]:
    """The ancestors that read a batch."""
    found = set(_batches_in(roots))
    for node in ancestors(roots, operands):
        if not found.isdisjoint(operands(node)):
            found.add(node)
    return found


def _count_alike(a: Tensor, b: Tensor) -> bool:
    """Whether two plain means are over as many run-time axes of the same data."""
    shared = set(_batches_in([a])).intersection(_batches_in([b]))
    return len(_count(a)) == len(_count(b)) and bool(shared)


def _is_mean(x: Tensor) -> bool:
    return _total_weight(x) is not None or bool(_count(x))


def _divisor(x: Tensor) -> Tensor | None:
    """The divisor of `x`, if `x` divides sums, perhaps scaled, by a scalar."""
    if x.op is not scalars.DIVIDE or not _is_scalar(x.inputs[1]):
        return None
    parts = ancestors([x.inputs[0]], lambda n: operands(n) if n.op in _LINEAR else ())
    return x.inputs[1] if any(part.op is reductions.SUM for part in parts) else None


def _total_weight(x: Tensor) -> Tensor | None:
    """The sum of weights that the weighted mean `x` divides by.

    `x` may also be a sum of weighted means with one divisor, such as an ensemble's losses.
    """
    if not _is_scalar(x):
        return None
    if x.op is reductions.SUM:
        x = x.inputs[0]
        while x.op in _COPIES:
            x = x.inputs[0]
    total = _divisor(x)
    while total is not None and total.op in (*_COPIES, *_GUARDS, scalars.DIVIDE):
        given = operands(total)[1:] if total.op is scalars.WHERE else operands(total)
        varying = [y for y in given if _sizes_in(y) is None]
        total = varying[0] if len(varying) == 1 else None
    return total if total is not None and total.op is reductions.SUM else None


def _count(x: Tensor) -> list[Tensor]:
    """The run-time sizes that the plain mean `x` divides by; empty if `x` is not a plain mean."""
    divisor = _divisor(x) if _is_scalar(x) else None
    return [] if divisor is None else _sizes_in(divisor) or []


def _sizes_in(x: Tensor) -> list[Tensor] | None:
    """The run-time sizes in a product of sizes and constants, or `None` for any other `x`."""
    factors = ancestors([x], lambda n: operands(n) if n.op in _PRODUCTS else ())
    if all(factor.op in (*_PRODUCTS, sources.SIZE, sources.CONSTANT) for factor in factors):
        return [n for n in factors if isinstance(n, Tensor) and n.op is sources.SIZE]
    return None


def _are_equal(a: Tensor, b: Tensor) -> bool:
    """Whether two sums add up the same expression, although it may have been written twice."""
    pending, seen = [(a, b)], set()
    while pending:
        x, y = map(_uncast, pending.pop())
        if x is y or (x.index, y.index) in seen:
            continue
        seen.add((x.index, y.index))
        if x.op is not y.op or x.shape != y.shape:
            return False
        if x.op is sources.CONSTANT:
            if not np.array_equal(x.attrs["value"], y.attrs["value"]):
                return False
        elif not x.inputs or len(x.inputs) != len(y.inputs) or x.attrs != y.attrs:
            return False
        pending += zip(operands(x), operands(y), strict=True)
    return True


def _uncast(x: Tensor) -> Tensor:
    return x.inputs[0] if x.op is scalars.CAST and x.dtype.kind == "f" else x
