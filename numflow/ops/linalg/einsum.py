"""Einstein summation, as transposes, sums and matrix products of two operands at a time."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from numflow.graph import shapes
from numflow.graph.build import checking
from numflow.graph.core import Tensor
from numflow.graph.shapes import Mismatch, Size
from numflow.ops import sources
from numflow.ops.math import elementwise, reductions
from numflow.ops.shape import views

_LABELS = r"[a-zA-Z]*(?:\.\.\.)?[a-zA-Z]*"
_USUAL_SIZE = 64  # Stands for a run-time size when the order of the products is chosen.


class _Term(NamedTuple):
    """An operand or a partial product, with a label for each axis."""

    x: Tensor
    labels: list[str]  # The axes of an ellipsis are ".1", ".2" and so on, from its end.


def _spelt_out(text: str, hidden: int) -> list[str]:
    before, ellipsis, after = text.partition("...")
    return [*before, *(f".{i}" for i in range(hidden, 0, -1) if ellipsis), *after]


def _parse(subscripts: Any, xs: list[Tensor]) -> tuple[list[_Term], list[str]]:
    """Returns the labelled operands, and the labels of the result."""
    text = subscripts.replace(" ", "") if isinstance(subscripts, str) else "?"
    inputs, arrow, output = text.partition("->")
    parts = inputs.split(",")
    if not all(re.fullmatch(_LABELS, part) for part in (*parts, output)):
        raise Mismatch(f"{subscripts!r} is not like 'ij,jk->ik' or '...ij,...jk'")
    if len(parts) != len(xs):
        raise Mismatch(f"{subscripts!r} needs {len(parts)} operands, not {len(xs)}")
    terms, most = [], 0
    for part, x in zip(parts, xs, strict=True):
        hidden = x.ndim - len(part.replace("...", ""))
        if hidden < 0 or (hidden and "..." not in part):
            raise Mismatch(f"{part!r} does not label {x.ndim} axes")
        terms.append(_Term(x, _spelt_out(part, hidden)))
        most = max(most, hidden)
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    if most and "..." not in output:
        raise Mismatch(f"the result of {subscripts!r} needs a '...' too")
    if any(output.count(c) > 1 or c not in inputs for c in output if c.isalpha()):
        raise Mismatch(f"each label of the result of {subscripts!r} must be an operand's, once")
    return terms, _spelt_out(output, most)


def _sizes(terms: list[_Term]) -> dict[str, Size]:
    sizes: dict[str, Size] = {}
    for x, labels in terms:
        own: dict[str, Size] = {}
        for label, size in zip(labels, x.shape, strict=True):
            own[label] = shapes.same(own.get(label), size, f" for the label {label!r}")
        for label, size in own.items():
            known = sizes.get(label, 1)
            note = f" for the label {label[0] * 3 if '.' in label else label!r}"
            sizes[label] = (
                size if known == 1 else known if size == 1 else shapes.same(known, size, note)
            )
    return sizes


def _simplified(term: _Term, sizes: dict[str, Size]) -> _Term:
    """Takes the diagonal for each repeated label of `term`, and drops axes that broadcast."""
    x, labels = term.x, list(term.labels)
    for axis in reversed(range(len(labels))):
        label = labels.pop(axis)
        if x.shape[axis] == 1 != sizes[label]:
            x = views.squeeze(x, axis)
        elif label in labels[:axis]:
            first = labels.index(label)
            x = views.broadcast_to(
                x, [sources.shape(x)[first if i == axis else i] for i in range(x.ndim)]
            )
            is_diagonal = sources.positions(x, axis) == sources.positions(x, first)
            x = reductions.sum(elementwise.where(is_diagonal, x, False), axis).astype(x.dtype)
        else:
            labels.insert(axis, label)
    return _Term(x, labels)


def _arranged(term: _Term, labels: Sequence[str]) -> Tensor:
    """Puts the axes of `term` in the order of `labels`, and sums over its other axes."""
    x, kept = term.x, [label for label in term.labels if label in labels]
    if others := [axis for axis, label in enumerate(term.labels) if label not in labels]:
        x = reductions.sum(x, others).astype(x.dtype)
    return x if kept == list(labels) else views.transpose(x, [kept.index(c) for c in labels])


def _merged(x: Tensor, first: int, count: int) -> Tensor:
    """Merges `count` axes of `x` into one, starting at the axis `first`."""
    sizes, size = sources.shape(x), shapes.product(x.shape[first : first + count])
    shape = *sizes[:first], -1 if size is None else size, *sizes[first + count :]
    return x if count == 1 else views.reshape(x, shape)


def _product(a: _Term, b: _Term, needed: Collection[str]) -> _Term:
    """Multiplies two terms, and sums over the labels that are not `needed` later."""
    shared = [label for label in a.labels if label in b.labels]
    batch, inner = ([c for c in shared if (c in needed) is kept] for kept in (True, False))
    rows, columns = ([c for c in t.labels if c in needed and c not in shared] for t in (a, b))
    left, right = _arranged(a, batch + rows + inner), _arranged(b, batch + inner + columns)
    lead, middle = len(batch), len(batch + rows)
    if not inner:
        left = views.expand_dims(left, range(middle, middle + len(columns)))
        return _Term(left * views.expand_dims(right, range(lead, middle)), batch + rows + columns)
    shape = *sources.shape(left)[:middle], *sources.shape(right)[lead + len(inner) :]
    if len(inner) > 1:  # Once merged, run-time sizes would need only the same product.
        right = views.broadcast_to(
            right, (*shape[:lead], *sources.shape(left)[middle:], *shape[middle:])
        )
    left = _merged(_merged(left, middle, len(inner)), lead, len(rows))
    right = _merged(_merged(right, lead + len(inner), len(columns)), lead, len(inner))
    return _Term(views.reshape(left @ right, shape), batch + rows + columns)


def _contract_cheapest(terms: list[_Term], output: list[str], sizes: dict[str, Size]) -> None:
    """Replaces the two terms whose product takes the fewest multiplications by that product."""

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(terms[i].labels) for i in pair)
        return a.isdisjoint(b), math.prod(sizes[label] or _USUAL_SIZE for label in a | b)

    i, j = min(itertools.combinations(range(len(terms)), 2), key=cost)
    b, a = terms.pop(j), terms.pop(i)
    terms.insert(i, _product(a, b, {*output, *(c for term in terms for c in term.labels)}))


def einsum(subscripts: str, *operands: Any, name: str | None = None) -> Tensor:
    """The sum of products that `subscripts` describes, such as `"bij,bjk->bik"`.

    It takes NumPy's notation, with ellipses, diagonals, broadcasting and an implicit result.
    """
    xs = elementwise.promote("einsum", *operands) if operands else []
    with checking("einsum", name, *xs):
        terms, output = _parse(subscripts, xs)
        sizes = _sizes(terms)
    terms = [_simplified(term, sizes) for term in terms]
    while len(terms) > 1:
        _contract_cheapest(terms, output, sizes)
    return sources.named(_arranged(terms[0], output), name)
