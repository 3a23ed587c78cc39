"""Finds wide output layers: `softmax_cross_entropy(h @ w + bias, labels)`, and its gradients.

A device may offer one kernel for such a layer, which works on a block of rows at a time. The
logits and their gradient, often the largest arrays of a step, are then never stored whole.

Whether a node is taken over depends only on the nodes that it is computed from. So its bits do not
depend on what else the run needs.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, cast

from numflow.compiler.passes.expand import PrimitiveGraph
from numflow.compiler.passes.prune import Pruned
from numflow.graph import shapes
from numflow.graph.build import apply
from numflow.graph.core import Node, Tensor, operands
from numflow.graph.op import RESULT, Kind, Op
from numflow.graph.shapes import Shape
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.ops.linalg.matmul import MATMUL
from numflow.ops.math import reductions, scalars
from numflow.ops.nn import softmax
from numflow.ops.shape import views

MIN_CLASSES = 2048
_MIN_ROWS = 128  # With fewer, the weights' gradient is better fused with their update.
# Each block reads all the weights again, so it has hundreds of rows, and at least their size.
_BLOCK_ROWS, _BLOCK_ELEMENTS = (512, 1024), 2**23
GROUP_ROWS = 16  # The bias's gradient is first summed over so many rows.
RESULTS = "loss", "d_h", "d_w", "d_bias", "workspace"


def block_rows(rows: int, width: int, classes: int) -> int:
    """The most rows in a block. It is part of the order of the gradients' sums."""
    least, most = _BLOCK_ROWS
    count = -(-rows // min(max(_BLOCK_ELEMENTS // classes, width, least), most))
    return -(-rows // max(count, 1))


def _shapes(
    h: Shape,
    w: tuple[int, int],
    labels: Shape,
    *others: Shape,
    extras: Sequence[str],
    wanted: Sequence[str],
    is_tied: bool,
) -> list[Shape]:
    rows = shapes.product(labels)
    if rows is not None:
        rows = block_rows(rows, *w)
        rows += ("d_bias" in wanted) * -(-rows // GROUP_ROWS)
    gradients = {"d_h": h, "d_w": w[::-1] if is_tied else w, "d_bias": w[1:]}
    # Rows start at cache lines, an odd number of them apart, so that they spread over the cache.
    workspace = rows, (-(-w[1] // 16) | 1) * 16
    return [labels, *(x if name in wanted else (0,) for name, x in gradients.items()), workspace]


def _cost(loss: Sequence[int], h: Sequence[int], w: Sequence[int], *others: Sequence[int]) -> int:
    """One product, or three if the last input is the loss's gradient."""
    return 2 * math.prod(h) * w[1] * (3 if tuple(others[-1]) == (*loss, 1) else 1)


# The inputs are h, w, the checked labels, and the `extras`: "bias" or the "logits" if the run has
# them anyway, and the loss's gradient "dy". If `is_tied`, the gradient for w is transposed.
OUTPUT_LAYER = Op(
    "output_layer",
    Kind.COMPOSITE,
    _shapes,
    cost=_cost,
    strided=True,
    private_results=len(RESULTS),
)


@dataclass(frozen=True, eq=False)
class _Layer:
    """The nodes that a loss is computed from, and its gradient `dy` if that is used."""

    h: Tensor
    w: Tensor
    labels: Tensor
    bias: Tensor | None
    logits: Tensor
    dy: Tensor | None = None

    @property
    def key(self) -> tuple[int, ...]:
        """Starts with what is equal for a loss and its gradients."""
        return tuple(x.index for x in (self.logits, self.labels, self.dy) if x is not None)


class OutputLayers:
    """Replaces the values of a run's nodes, as they are lowered, by results of `OUTPUT_LAYER`."""

    def __init__(self, run: Pruned, graph: PrimitiveGraph) -> None:
        self._run, self._graph = run, graph
        self._found: dict[Node, tuple[_Layer, str]] = {}
        self._wanted: dict[tuple[int, ...], set[str]] = collections.defaultdict(set)
        if any(x.op in (softmax.CROSS_ENTROPY, softmax.LABEL_MASK) for x in run.running):
            for node in run.running:
                if isinstance(node, Tensor) and (found := self._match(node)):
                    self._found[node] = found
                    self._wanted[found[0].key].add(found[1])
        roots = (*run.request.fetches, *run.request.targets) if self._found else ()
        self._computed = set(ancestors(roots, self._reads))

    def substitute(
        self, node: Tensor, values: dict[Node, Tensor], lower: Callable[[Iterable[Node]], None]
    ) -> None:
        """Replaces `values[node]`, if it can. `lower` adds the values of further nodes."""
        if node not in self._found:
            return
        layer, name = self._found[node]
        if (value := self._result(layer, name, values)) is None:
            return
        values[node] = views.reshape(value, sources.shape(values[node]))
        if name != "loss":
            return
        # If the loss's gradient can be known first, as it can for any weighted mean, the call for
        # the gradients gives the loss too. Usually the gradient needs the loss's shape.
        for other, _ in self._found.values():
            if other.dy is not None and other.key[:2] == layer.key:
                early = [x for x in ancestors([other.dy], self._run.needs) if x not in values]
                users: set[Node] = {node}
                for x in early:
                    users.update([x] * (not users.isdisjoint(self._reads(x))))
                if other.dy not in users and not any(x.scans for x in early):
                    lower(early)
                    for x in users - {node}:
                        values.pop(x, None)
                    values[node] = cast(Tensor, self._result(other, name, values))
                    return

    def _result(self, layer: _Layer, name: str, values: dict[Node, Tensor]) -> Tensor | None:
        """One result of the call for `layer`, if the device offers that call."""
        dense, logits = self._graph.dense, values[layer.logits]
        given = {"logits": layer.logits} if layer.logits in self._computed else {"bias": layer.bias}
        extras = {key: x for key, x in (given | {"dy": layer.dy}).items() if x is not None}
        labels = dense(softmax.checked_labels(values[layer.labels], logits))
        inputs = [dense(values[layer.h]), values[layer.w], labels]
        inputs += (dense(values[x]) for x in extras.values())
        is_tied = layer.w.op is views.TRANSPOSE
        attrs: dict[str, Any] = {"extras": tuple(extras), "is_tied": is_tied}
        attrs |= {"wanted": tuple(sorted(self._wanted[layer.key])), RESULT: RESULTS.index(name)}
        y = apply(OUTPUT_LAYER, inputs, logits.dtype, **attrs)
        if y not in self._graph.offered:
            return None
        return y.T if is_tied and name == "d_w" else y

    def _reads(self, node: Node) -> Iterable[Node]:
        """The nodes whose values `node` needs, unless the run has the logits."""
        if node in self._found:
            layer = self._found[node][0]
            return (
                x for x in (layer.h, layer.w, layer.labels, layer.bias, layer.dy) if x is not None
            )
        return () if node in self._run.fed else (*operands(node), *node.controls)

    def _made_by(self, op: Op, x: Tensor) -> Sequence[Tensor]:
        """The operands of `x` if the run computes it with `op`, outside all loops. Else none."""
        return operands(x) if x.op is op and x not in self._run.fed and not x.scans else ()

    def _unshaped(self, x: Tensor) -> Tensor:
        """`x` before the reshapes that keep its last axis."""
        while (made := self._made_by(views.RESHAPE, x)) and made[0].shape[-1:] == x.shape[-1:]:
            [x] = made
        return x

    def _match(self, node: Tensor) -> tuple[_Layer, str] | None:
        """The layer of which `node` is a result, and the result's name."""
        if made := self._made_by(softmax.CROSS_ENTROPY, node):
            layer = self._of_logits(*made)
            return (layer, "loss") if layer else None
        if made := self._made_by(reductions.SUM, node):
            layer = self._of_gradient(made[0])
            is_of_rows = layer and node.shape == (*[1] * (node.ndim - 1), layer.w.shape[1])
            return (layer, "d_bias") if layer and is_of_rows else None
        if made := self._made_by(MATMUL, node):
            a, b = made
            if (layer := self._of_gradient(a)) and self._untransposed(b) is layer.w:
                return layer, "d_h"
            layer = self._of_gradient(b)
            if layer and b.ndim == 2 and (h := self._untransposed(a)) is not None:
                return (layer, "d_w") if self._unshaped(h) is self._unshaped(layer.h) else None
        return None

    def _untransposed(self, x: Tensor) -> Tensor | None:
        is_turned = self._made_by(views.TRANSPOSE, x) and x.attrs["axes"] == (1, 0)
        return x.inputs[0] if is_turned else None

    def _of_logits(self, logits: Tensor, labels: Tensor) -> _Layer | None:
        classes, rows = logits.shape[-1] or 0, shapes.product(labels.shape)
        if classes < MIN_CLASSES or (rows is not None and rows < _MIN_ROWS):
            return None
        product, bias = self._unshaped(logits), None
        terms = self._made_by(scalars.ADD, product)
        for a, b in zip(terms, terms[::-1], strict=True):
            if b.shape == (*[1] * (b.ndim - 1), classes) and a.shape[-1:] == (classes,):
                product, bias = self._unshaped(a), b
                break
        if not (made := self._made_by(MATMUL, product)):
            return None
        h, w = made
        return _Layer(h, w, labels, bias, logits) if w.ndim == 2 and (w.shape[0] or 0) > 1 else None

    def _of_gradient(self, x: Tensor) -> _Layer | None:
        """The layer whose logits have the gradient `x`: `dy * (softmax(logits) - one_hot)`."""
        if not x.ndim or (x.shape[-1] or 0) < MIN_CLASSES:
            return None
        try:
            dy, difference = self._made_by(scalars.CHAIN, self._unshaped(x))
            shares, one_hot = self._made_by(scalars.SUBTRACT, difference)
            [logits] = self._made_by(softmax.SOFTMAX, shares)
            [mask] = self._made_by(scalars.CAST, one_hot)
            [labels] = self._made_by(softmax.LABEL_MASK, mask)
        except ValueError:
            return None
        is_own = mask.inputs[1] is logits and shares.attrs["axis"] == labels.ndim
        layer = self._of_logits(logits, labels)
        return (
            replace(layer, dy=dy) if layer and is_own and dy.shape == (*labels.shape, 1) else None
        )
