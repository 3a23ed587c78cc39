"""The structure of a run: a key that is equal for two runs only if they compile to the same plan.

The key describes all that the passes read of a `Pruned`. It leaves out the values of the constants
that a plan takes as arguments, the nodes' lines, and all names but those of variables. It is made
of numbers, text, dtypes and ops, so it keeps no graph alive. Keys are compared in full, and not by
a digest.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from numflow.compiler.passes.expand import constant_identity, is_argument
from numflow.compiler.passes.prune import Pruned
from numflow.graph.core import Node, Tensor
from numflow.ops.sources import CONSTANT
from numflow.ops.stateful.state import VARIABLE

_EXACT = frozenset([int, str, bytes, type(None)])  # Types whose equal values cannot be told apart.


class _NotPlain(Exception):
    """An attribute is an object that may change, or may refer to a graph or its data."""


def structure_of(run: Pruned) -> Hashable | None:
    """The key of `run`, or `None` if an op has an attribute that is not plain data."""
    request, number = run.request, run.numbers.get

    def numbers(nodes: Iterable[Node]) -> tuple[int | None, ...]:
        return tuple(map(number, nodes))

    try:
        nodes = _describe(run.numbers)
    except _NotPlain:
        return None
    return (
        nodes,
        numbers(run.nodes),
        numbers(request.fetches),
        numbers(request.targets),
        numbers(request.feeds),
        request.dry,
        request.draws is None,
        request.by_hook,
        frozenset(numbers(run.advancing)),
        frozenset(numbers(run.side.draws)),
        run.side.resets,
    )


def _describe(numbers: dict[Node, int]) -> tuple[Hashable, ...]:
    number, described = numbers.get, list[Hashable]()
    firsts: dict[Hashable, int] = {}  # The compiler merges equal constants into the first of them.
    for node in numbers:
        op, inputs = node.op, tuple(map(number, node.inputs))
        own: Hashable = None
        if op is CONSTANT:
            own = constant_identity(node)
            own = firsts.setdefault(own, len(described)) if is_argument(node) else own
        elif op is VARIABLE:
            own = node.name
        elif node.attrs:
            own = _exact(tuple(node.attrs.items()))
        if None in inputs:  # A shape input that was pruned.
            own = own, tuple([(x.dtype, x.shape) for x in node.inputs])
        if node.controls:
            own = own, tuple(map(number, node.controls)), None
        if isinstance(node, Tensor):
            described.append((op, own, inputs, node.dtype, node.shape))
        else:
            described.append((op, own, inputs))
    return tuple(described)


def _exact(value: Any) -> Any:
    """A key for an attribute that tells 1 from 1.0 and `True`, and 0.0 from -0.0."""
    kind = type(value)
    if isinstance(value, tuple):
        return kind, *[item if type(item) in _EXACT else _exact(item) for item in value]
    if kind in (float, complex) or isinstance(value, np.number | np.bool_):
        return kind, np.array(value).tobytes()
    if kind in _EXACT or kind is bool or isinstance(value, np.dtype):
        return kind, value
    if kind is range:  # Ranges with the same members are equal.
        return kind, value.start, value.stop, value.step
    raise _NotPlain
