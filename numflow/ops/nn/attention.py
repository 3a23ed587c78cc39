"""Attention and its gradients, as composite ops that a device can run without storing the scores.

Queries are (..., queries, heads, width), and keys and values (..., keys, key heads, width), which
is how a projection leaves them. Each key head serves `group` consecutive query heads. The scores
are (..., heads, queries, keys). The attribute `extras` names an op's last inputs, from `EXTRAS`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from numflow._memory import Array
from numflow.graph import shapes
from numflow.graph.build import call, call_all, sibling
from numflow.graph.core import Tensor
from numflow.graph.dtypes import BOOL, FLOAT32, INT64
from numflow.graph.op import RESULT, Kind, Op, expect
from numflow.graph.shapes import Mismatch, Shape
from numflow.ops import sources, stored
from numflow.ops.batching import Batch
from numflow.ops.math import elementwise, reductions
from numflow.ops.math.scalars import chain
from numflow.ops.shape import views
from numflow.ops.stateful import hashing

# The optional inputs in their order, with their dtypes; `None` is the queries'. All broadcast to
# the scores, and those after "mask" have one element for each row of the scores.
EXTRAS = {
    "bias": None,  # Is added to the scaled scores.
    "mask": BOOL,  # Is true where a query may attend to a key.
    "last": INT64,  # The position of the last key that a query may attend to.
    "rate": None,  # The probability that dropout zeroes a weight,
    "stream": INT64,  # the key of its random numbers,
    "counter": INT64,  # and the counter of the number for the row's first weight.
}
DROPOUT = "rate", "stream", "counter"
MAX_KEYS = 2**31 - 1


def scores_shape(query: Shape, key: Shape, value: Shape, group: int) -> Shape:
    """The shape of the scores. Raises `Mismatch` unless the three inputs fit each other."""
    expect(len(query) == len(key) == len(value) > 2, "three tensors of one rank, at least 3")
    *batch, keys, heads = map(shapes.same, key[:-1], value[:-1])
    shapes.same(query[-1], key[-1])
    if keys is not None and not 0 < keys <= MAX_KEYS:
        raise Mismatch(f"there must be from 1 to {MAX_KEYS} keys, not {keys}")
    expect(group == 1 or None not in (heads, query[-2]), "known numbers of heads to group them")
    heads = shapes.same(query[-2], heads if group == 1 or heads is None else heads * group)
    return (*map(shapes.same, query[:-3], batch), heads, query[-3], keys)


def fitted(scores: Shape, extra: Shape) -> Shape:
    """`scores`, with any sizes that `extra` adds to it. `extra` must broadcast to that."""
    pairs = zip(scores[::-1], extra[::-1], strict=False)
    if len(extra) > len(scores) or any(shapes.is_unit(a) > shapes.is_unit(b) for a, b in pairs):
        raise Mismatch("the mask is larger than the scores")
    return shapes.broadcast(scores, extra)


def _shapes(inputs: Sequence[Shape], group: int, extras: Sequence[str]) -> tuple[Shape, ...]:
    """The shapes of the scores, and of attention's three results."""
    scores = scores_shape(inputs[0], inputs[1], inputs[2], group)
    for name, shape in zip(extras, inputs[len(inputs) - len(extras) :], strict=True):
        scores = fitted(scores, shape)
        expect(name in ("bias", "mask") or all(map(shapes.is_unit, shape[-1:])), f"a {name} a row")
    rows = *scores[:-3], scores[-2], scores[-3]
    return scores, (*rows, inputs[2][-1]), (*rows, 1), (*rows, 1)


def _gradient_shapes(*inputs: Shape, scale: float, group: int, extras: Sequence[str]) -> Any:
    """The shapes of the gradients for the queries, keys and values, and for the scores."""
    scores, result, *statistics = _shapes(inputs, group, extras)
    for given, wanted in zip(inputs[3:7], (result, *statistics, result), strict=True):
        expect(len(given) == len(wanted), "attention's results, and a gradient for the first")
        for a, b in zip(given, wanted, strict=True):
            shapes.same(a, b)
    return *inputs[:3], scores


def _check(count: int) -> Callable[..., None]:
    """The `check` of an op that has `count` inputs before its extras."""

    def check(*inputs: Tensor, scale: float, group: int, extras: Sequence[str]) -> None:
        expect([x for x in EXTRAS if x in extras] == list(extras), "known extras, in their order")
        expect(len({x in extras for x in DROPOUT}) == 1, "all or none of dropout's inputs")
        wanted = [inputs[0].dtype if EXTRAS[x] is None else EXTRAS[x] for x in extras]
        expect([x.dtype for x in inputs[count:]] == wanted, "an input for each of its extras")

    return check


class _Weights:
    """The attention weights of some inputs, in simpler ops, and the products that use them.

    Attributes:
        top: The largest score of each row.
        total: The sum over each row of `exp(score - top)`, or 1 if the row is all masked.
        softmax: The weights before dropout.
    """

    def __init__(self, inputs: Sequence[Tensor], attrs: Mapping[str, Any]) -> None:
        self.query, self.key, self.value = inputs[:3]
        self.scale: float = attrs["scale"]
        self._group, names = attrs["group"], attrs["extras"]
        self._extras = extras = dict(zip(names, inputs[len(inputs) - len(names) :], strict=True))
        scores = self.dots(self.query, self.key) * self.scale
        if "bias" in extras:
            scores = scores + extras["bias"]
        if "mask" in extras:
            scores = elementwise.where(extras["mask"], scores, -math.inf)
        if "last" in extras:
            is_seen = sources.positions(scores, -1) <= extras["last"]
            scores = elementwise.where(is_seen, scores, -math.inf)
        top = reductions.max(elementwise.stop_gradient(scores), -1, keepdims=True)
        self.top = elementwise.maximum(top, np.finfo(scores.dtype).min)
        powers = elementwise.exp(scores - self.top)
        total = reductions.sum(powers, -1, keepdims=True)
        self.total = elementwise.where(total == 0, 1, total)
        self.softmax = powers / self.total

    def dropped(self, x: Tensor) -> Tensor:
        """`x`, which is like the scores, zeroed and scaled as dropout does to the weights."""
        if "rate" not in self._extras:
            return x
        rate, stream, counter = (self._extras[name] for name in DROPOUT)
        bits = hashing.mix(stream, counter + sources.positions(x, -1))
        is_kept = hashing.unit_interval(bits, FLOAT32) >= rate.astype(FLOAT32)
        return x * elementwise.where(is_kept, 1 / (1 - elementwise.stop_gradient(rate)), 0)

    def centered(self, x: Tensor) -> Tensor:
        """`x`, which is like the scores, less each row's mean under the softmax."""
        return x - reductions.sum(chain(x, self.softmax), -1, keepdims=True)

    def dots(self, rows: Tensor, columns: Tensor) -> Tensor:
        """The dot products of `rows`, which are like the queries, and `columns`, like the keys."""
        return self._product(_turned(rows), views.swapaxes(_turned(columns), -1, -2))

    def over_keys(self, weights: Tensor, x: Tensor) -> Tensor:
        """For each query, the weighted sum of `x`, which is like the keys."""
        return _turned(self._product(weights, _turned(x)))

    def over_queries(self, weights: Tensor, x: Tensor) -> Tensor:
        """For each key, the weighted sum of `x`, which is like the queries."""
        sums = views.swapaxes(weights, -1, -2) @ _turned(x)
        return _turned(sums if self._group == 1 else reductions.sum(self._grouped(sums), -3))

    def _grouped(self, x: Tensor) -> Tensor:
        *batch, heads, rows, columns = sources.shape(x)
        return views.reshape(x, (*batch, heads // self._group, self._group, rows, columns))

    def _product(self, a: Tensor, b: Tensor) -> Tensor:
        if self._group == 1:
            return a @ b
        product = self._grouped(a) @ views.expand_dims(b, -3)
        sizes = sources.shape(product)
        return views.reshape(product, (*sizes[:-4], a.shape[-3], *sizes[-2:]))


def _turned(x: Tensor) -> Tensor:
    """`x` with its axes of positions and of heads exchanged."""
    return views.swapaxes(x, -2, -3)


def _expand(*inputs: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    w = _Weights(inputs, attrs)
    return w.over_keys(w.dropped(w.softmax), w.value), _turned(w.top), _turned(w.total)


def _expand_gradients(*inputs: Tensor, **attrs: Any) -> tuple[Tensor, ...]:
    """The gradients for the queries, keys and values, and for the scores."""
    w, dy = _Weights(inputs, attrs), inputs[6]
    scores = chain(w.softmax, w.centered(w.dropped(w.dots(dy, w.value))))
    query, key = w.over_keys(scores, w.key), w.over_queries(scores, w.query)
    return query * w.scale, key * w.scale, w.over_queries(w.dropped(w.softmax), dy), scores


def _attrs(y: Tensor) -> dict[str, Any]:
    return {name: value for name, value in y.attrs.items() if name != RESULT}


def _is_bias(y: Tensor, i: int) -> bool:
    return "bias" in y.attrs["extras"] and i == len(y.inputs) - len(y.attrs["extras"])


def _from_scores(w: _Weights, scores: Tensor, i: int) -> Tensor:
    """The gradient for the queries (0), the keys (1) or the bias, given that for the scores."""
    if i > 1:
        return scores
    return (w.over_queries(scores, w.query) if i else w.over_keys(scores, w.key)) * w.scale


def _grad(dy: Tensor, y: Tensor, i: int) -> Tensor | None:
    """`top` counts as a constant, since any shift of the scores would serve in its place."""
    result = y.attrs[RESULT]
    if result == 1 or (result, i) == (2, 2) or not (i < 3 or _is_bias(y, i)):
        return None
    if result == 2:
        w = _Weights(y.inputs, y.attrs)
        return _from_scores(w, w.softmax * _turned(dy * y), i)
    # The gradient ops account for how these three follow from the inputs.
    results = [elementwise.stop_gradient(x) for x in (y, sibling(y, 1), sibling(y, 2))]
    inputs = *y.inputs[:3], *results, dy, *y.inputs[3:]
    if i < 3:
        return call(ATTENTION_GRADIENT, *inputs, **_attrs(y), result=i)
    return call(ATTENTION_SCORES_GRADIENT, *inputs, **_attrs(y))


def _second_grad(dz: Tensor, z: Tensor, i: int) -> Tensor | None:
    """The gradient of one of attention's gradients, which are numbered as they are expanded."""
    if i not in (0, 1, 2, 6) and not _is_bias(z, i):
        return None
    w, dy, result = _Weights(z.inputs, z.attrs), z.inputs[6], z.attrs.get(RESULT, 3)
    if result == 2:
        if i in (2, 6):
            return None if i == 2 else w.over_keys(w.dropped(w.softmax), dz)
        return _from_scores(w, w.softmax * w.centered(w.dropped(w.dots(dy, dz))), i)
    if result < 2:
        dz = dz * w.scale
    spread = w.centered(dz if result == 3 else w.dots(*((w.query, dz) if result else (dz, w.key))))
    if i in (2, 6):
        weights = w.dropped(w.softmax * spread)
        return w.over_queries(weights, dy) if i == 2 else w.over_keys(weights, w.value)
    pull = w.centered(w.dropped(w.dots(dy, w.value)))
    total: Tensor = _from_scores(w, w.softmax * w.centered(spread * pull), i)
    if {i, result} == {0, 1}:  # The queries' gradient has the keys as a factor, and the reverse.
        total = total + (w.over_queries if i else w.over_keys)(w.softmax * pull, dz)
    return total


def _reference_weights(
    arrays: Sequence[Array], scale: float, group: int, extras: Sequence[str]
) -> tuple[Array, ...]:
    """The keys and values for each query head, the softmax, dropout's factors, `top`, `total`."""
    given = dict(zip(extras, arrays[len(arrays) - len(extras) :], strict=True))
    key, value = (np.repeat(x, group, -2) for x in arrays[1:3])
    scores = np.einsum("...qhw,...khw->...hqk", arrays[0], key) * scale + given.get("bias", 0)
    positions, factors = np.arange(scores.shape[-1]), np.ones_like(scores)
    is_seen = given.get("mask", True) & (positions <= given.get("last", MAX_KEYS))
    scores = np.where(is_seen, scores, -np.inf)
    top = np.maximum(scores.max(-1, keepdims=True), np.finfo(scores.dtype).min)
    total = np.maximum(np.exp(scores - top).sum(-1, keepdims=True), 1)
    if "rate" in given:
        mix, unit = cast(Any, (hashing.THREEFRY.reference, hashing.UNIT_INTERVAL.reference))
        uniform = unit(mix(given["stream"], given["counter"] + positions), "float32")
        is_kept = uniform >= given["rate"].astype(FLOAT32)
        factors = factors * is_kept / (1 - given["rate"])
    return key, value, np.exp(scores - top) / total, factors, top, total


def _reference(*arrays: Array, **attrs: Any) -> tuple[Array, ...]:
    _, value, softmax, factors, top, total = _reference_weights(arrays, **attrs)
    result = np.einsum("...hqk,...khw->...qhw", softmax * factors, value)
    return result, top.swapaxes(-2, -3), total.swapaxes(-2, -3)


def _reference_gradients(*arrays: Array, **attrs: Any) -> tuple[Array, ...]:
    key, value, softmax, factors, _, _ = _reference_weights(arrays, **attrs)
    dy, scale, group = arrays[6], attrs["scale"], attrs["group"]
    pull = np.einsum("...qhw,...khw->...hqk", dy, value) * factors
    scores = softmax * (pull - (softmax * pull).sum(-1, keepdims=True))

    def over_queries(weights: Array, x: Array) -> Array:
        sums = np.einsum("...hqk,...qhw->...khw", weights, x)
        return np.asarray(sums.reshape(*arrays[1].shape[:-1], group, x.shape[-1]).sum(-2))

    query = np.einsum("...hqk,...khw->...qhw", scores, key) * scale
    return (
        query,
        over_queries(scores, arrays[0]) * scale,
        over_queries(softmax * factors, dy),
        scores,
    )


def _cost(of_keys: int, of_values: int) -> Callable[..., int]:
    """The `cost` of so many products of each width. Masked scores count, even if skipped."""

    def cost(
        _: Any, query: Sequence[int], key: Sequence[int], value: Sequence[int], *__: Any
    ) -> int:
        return 2 * math.prod(query[:-1]) * key[-3] * (of_keys * key[-1] + of_values * value[-1])

    return cost


def _batch(b: Batch) -> Tensor:
    count = len(b.inputs) - len(b.y.attrs["extras"])
    return b.apply([b.full(i) if i < count else b.aligned(i) for i in range(len(b.inputs))])


_ATTRIBUTES = {"scale": stored.real, "group": stored.integer(1), "extras": stored.each(stored.text)}

# The results are the weighted sums of the values, and then `top` and `total` as in `_Weights`.
ATTENTION = Op(
    "attention",
    Kind.COMPOSITE,
    lambda *inputs, scale, group, extras: _shapes(inputs, group, extras)[1:],
    _reference,
    _grad,
    dtypes="T T T any* -> T T T, T: float",
    attributes=_ATTRIBUTES,
    check=_check(3),
    cost=_cost(1, 1),
    strided=True,
    batch=_batch,
    expand=_expand,
)
# The gradients for the queries, keys and values. After those three, the inputs are attention's
# three results, which only a kernel uses, and the gradient for the first of them.
ATTENTION_GRADIENT = Op(
    "attention_gradient",
    Kind.COMPOSITE,
    _gradient_shapes,
    _reference_gradients,
    _second_grad,
    dtypes="T T T T T T T any* -> T T T, T: float",
    attributes=_ATTRIBUTES,
    check=_check(7),
    cost=_cost(3, 2),
    strided=True,
    batch=_batch,
    expand=_expand_gradients,
)
# The gradient for the scores, and so for a bias, from the same inputs.
ATTENTION_SCORES_GRADIENT = Op(
    "attention_scores_gradient",
    Kind.COMPOSITE,
    lambda *inputs, **attrs: _gradient_shapes(*inputs, **attrs)[3],
    lambda *arrays, **attrs: _reference_gradients(*arrays, **attrs)[3],
    _second_grad,
    dtypes="T T T T T T T any* -> T, T: float",
    attributes=_ATTRIBUTES,
    check=_check(7),
    cost=_cost(1, 1),
    strided=True,
    batch=_batch,
    expand=lambda *inputs, **attrs: _expand_gradients(*inputs, **attrs)[3],
)


def attention(
    query: Tensor, key: Tensor, value: Tensor, scale: float, group: int, **given: Tensor | None
) -> tuple[Tensor, ...]:
    """Applies `ATTENTION`, with those of `EXTRAS` that are `given`."""
    extras = {name: x for name in EXTRAS if (x := given.get(name)) is not None}
    inputs = query, key, value, *extras.values()
    return call_all(ATTENTION, *inputs, scale=float(scale), group=group, extras=tuple(extras))


def merged(first: Sequence[Tensor], second: Sequence[Tensor]) -> Tensor:
    """Attention to two sets of keys at once, from the results of `attention` for each set."""
    top = elementwise.maximum(first[1], second[1])
    a, b = (total * elementwise.exp(own - top) for _, own, total in (first, second))
    return (first[0] * a + second[0] * b) / (a + b)
