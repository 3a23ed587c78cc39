"""Checks of what a `Rule`'s `init` and `update` return. `rule` is the class's name, for errors."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numflow.errors import InvalidArgumentError
from numflow.graph import dtypes
from numflow.graph.build import error_context
from numflow.graph.core import Node, Tensor, Variable, operands, type_of
from numflow.graph.walk import ancestors, label, predecessors
from numflow.ops import sources
from numflow.ops.math import narrowing

_NUMERIC = Tensor, np.ndarray, np.generic, int, float
_USE_DENSE = "or make the gradient dense, as with Embedding(sparse=False)"


def initial_state(rule: str, w: Variable, given: Any) -> dict[str, Any]:
    """The result of `init`, as initial values by key. A Python float takes the weight's dtype."""
    if not isinstance(given, Mapping):
        raise _error(rule, "init", w, f"must return a dict, not {_shown(given)}")
    for key, value in given.items():
        if not isinstance(key, str) or not key or "/" in key:
            raise _error(rule, "init", w, f"gave the key {key!r}, not a name without a slash")
        if key == "step":
            complaint = "gave the key 'step', which is reserved; use update's argument step"
            raise _error(rule, "init", w, complaint)
        if not isinstance(value, _NUMERIC):
            complaint = f"gave {_shown(value)} as {key!r}, not a tensor, an array or a number"
            raise _error(rule, "init", w, complaint)
    return {key: w.dtype.type(x) if type(x) is float else x for key, x in given.items()}


def new_values(
    rule: str,
    w: Variable,
    state: Mapping[str, Variable],
    old: Mapping[Variable, Tensor],
    result: Any,
) -> dict[Variable, Tensor]:
    """The result of `update` by variable, each in the type of the `old` value that it replaces."""
    if not (isinstance(result, tuple | list) and len(result) == 2):
        complaint = f"must return the pair (new weight, new state), not {_shown(result)}"
        raise _error(rule, "update", w, complaint)
    weight, new = result
    if not isinstance(new, Mapping):
        raise _error(rule, "update", w, f"must return its state as a dict, not {_shown(new)}")
    if new.keys() != state.keys():
        complaint = f"returned the state {list(new)}, but init made {list(state)}"
        raise _error(rule, "update", w, complaint)
    values = {x: _like(old[x], new[key], rule, w, repr(key)) for key, x in state.items()}
    return values | {w: _like(old[w], weight, rule, w, "weight")}


def require_rows(rule: str, w: Variable, state: Mapping[str, Variable]) -> None:
    """Refuses state that is no scalar and cannot be cut to the rows of a sparse gradient."""
    for key, x in state.items():
        if x.ndim and (x.ndim, x.shape[0]) != (w.ndim, w.shape[0]):
            complaint = (
                f"gave {type_of(x)} as {key!r}, which cannot be cut to the rows of a sparse "
                f"gradient. Make it a scalar, give it the axes and rows of {type_of(w)}, "
                f"{_USE_DENSE}"
            )
            raise _error(rule, "init", w, complaint)


def require_independent_rows(
    rule: str, w: Variable, rows: list[Tensor], results: Iterable[Tensor]
) -> None:
    """Refuses an update that combines `rows`, as a norm or a cumulative sum over them does.

    The rows of a sparse gradient have repeats and padding, which would count in such a result.
    """
    first, from_rows = min(x.index for x in rows), set[Node](rows)
    for node in _ancestors_since(results, first):
        if isinstance(node, Tensor) and not from_rows.isdisjoint(operands(node)):
            along_rows = node.attrs.get("axis") == 0 and node.inputs[0] in from_rows
            if along_rows or node.shape[:1] != rows[0].shape[:1]:
                complaint = (
                    f"combines the rows of a sparse gradient, in {label(node)}. Treat each row "
                    f"apart from the others, {_USE_DENSE}"
                )
                raise _error(rule, "update", w, complaint)
            from_rows.add(node)


def depends_on(results: Iterable[Tensor], x: Tensor) -> bool:
    """Whether any of `results` is computed from `x`."""
    return any(node is x for node in _ancestors_since(results, x.index))


def _ancestors_since(roots: Iterable[Node], index: int) -> list[Node]:
    """The ancestors, without going behind nodes up to `index`, such as the backward pass."""
    return ancestors(roots, lambda node: predecessors(node) if node.index > index else ())


def _like(old: Tensor, value: Any, rule: str, w: Variable, role: str) -> Tensor:
    """`value` in the dtype of `old`. Nothing broadcasts, since that would hide a mistake."""
    if isinstance(value, Tensor) and value.shape == old.shape and value.dtype == old.dtype:
        return value
    if not isinstance(value, _NUMERIC):
        raise _error(rule, "update", w, f"returned {_shown(value)} as the new {role}")
    new = sources.as_tensor(np.float64(value) if type(value) is float else value, w.graph)
    sizes = zip(new.shape, old.shape, strict=False)
    fits = new.ndim == old.ndim and all(have in (None, want) for have, want in sizes)
    if not fits or not dtypes.casts_within_kind(new.dtype, old.dtype):
        complaint = f"returned {type_of(new)} as the new {role}, which is {type_of(old)}"
        raise _error(rule, "update", w, complaint)
    return new.astype(old.dtype) if old.dtype.kind == "f" else narrowing.narrowed(new, old.dtype)


def _error(rule: str, method: str, w: Variable, complaint: str) -> InvalidArgumentError:
    return InvalidArgumentError(error_context(f"{rule}.{method} for", w.name)(complaint))


def _shown(value: Any) -> str:
    return type_of(value) if isinstance(value, Tensor) else reprlib.repr(value)
