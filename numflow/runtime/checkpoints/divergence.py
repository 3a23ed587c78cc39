"""Refusing to save variables that training has made NaN or infinite.

Some variables are infinite on purpose, such as a mask or a running minimum. An infinity counts as
deliberate if the variable started with it, was given it by `set` or `restore`, or is assigned an
infinite constant. A NaN counts as deliberate only if the variable started with one.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from numflow._memory import Array
from numflow.compiler.request import Request
from numflow.declarations.readers import Readers
from numflow.declarations.training import Trained
from numflow.errors import NonFiniteError
from numflow.graph.core import Node, Tensor, Variable, contents, operands
from numflow.graph.op import Effect
from numflow.graph.variables import initial_value
from numflow.graph.walk import ancestors
from numflow.ops import sources
from numflow.runtime.engine import Engine

_NAN, _INFINITIES = "NaN", frozenset({"inf", "-inf"})

# For each session, the infinities that the user has put in each variable.
_given: weakref.WeakKeyDictionary[Engine, dict[str, set[str]]] = weakref.WeakKeyDictionary()


def _non_finite(array: Any) -> set[str]:
    """Returns which of NaN, inf and -inf `array` holds. A finite array costs no extra memory."""
    if array.dtype.kind != "f" or not array.size or -np.inf < array.min() <= array.max() < np.inf:
        return set()
    found = {_NAN: np.isnan(array), "inf": array == np.inf, "-inf": array == -np.inf}
    return {kind for kind, places in found.items() if places.any()}


def note_given(engine: Engine, values: Mapping[Tensor, Array]) -> None:
    """Records the infinities in `values`, before they are stored on the user's behalf."""
    for variable, array in values.items():
        if found := _non_finite(array) & _INFINITIES:
            # Writing back what training produced does not make it deliberate.
            found -= _non_finite(engine.state.read(variable))
            _given.setdefault(engine, {}).setdefault(variable.name, set()).update(found)


def require_finite(
    engine: Engine,
    variables: Iterable[Tensor] | None,
    action: str,
    values: Mapping[str, Array] | None = None,
) -> None:
    """Raises `NonFiniteError`, "Will not <action>: ...", if training has ruined any of `variables`.

    `variables=None` checks all state. `values` are the current values by name, for a caller
    that has already read them.
    """
    for variable in contents(engine.graph).state if variables is None else variables:
        if isinstance(variable, Variable) and variable.dtype.kind == "f":
            array = engine.state.read(variable) if values is None else values[variable.name]
            if (found := _non_finite(array)) and (found := found - _allowed(engine, variable)):
                raise NonFiniteError(
                    f"Will not {action}: {variable.name!r} holds {min(found)} at step "
                    f"{engine.step}, so training has diverged. Earlier files are untouched. Go on "
                    "from one with a lower learning rate or clip_norm; a NanGuard stops at the "
                    "first bad update. A variable that only records a value needs trainable=False."
                    f"\n  built at {variable.origin}"
                )


def _allowed(engine: Engine, variable: Variable) -> set[str]:
    """Returns the non-finite values that `variable` may hold."""
    graph = variable.graph
    users = [node for node in Trained.of(graph).nodes if any(x is variable for x in node.inputs)]
    writes = [node for node in users if node.op.effect is Effect.WRITE]
    writes = [node for node in writes if node.inputs[0] is variable]
    if not variable.trainable and len(writes) in (0, len(users)):
        return {_NAN, *_INFINITIES}  # Training does not write it, or only records a value in it.
    allowed = _initial(engine, variable) | _given.get(engine, {}).get(variable.name, set())
    if not variable.trainable and variable not in contents(graph).bookkeeping:
        return allowed | _INFINITIES
    for node in ancestors([write.inputs[1] for write in writes], _forward_operands):
        if node.op is sources.CONSTANT:
            allowed |= _non_finite(node.attrs["value"]) & _INFINITIES
    return allowed


def _forward_operands(node: Node) -> tuple[Node, ...]:
    """Returns a node's operands, or none for a gradient or a batch.

    An infinity in the loss or in the data does not make an infinite weight deliberate.
    """
    is_batch = any(x in Readers.of(node.graph).row_nodes for x in node.inputs)
    return () if node.source is not None or is_batch else operands(node)


def _initial(engine: Engine, variable: Variable) -> set[str]:
    """Returns the non-finite values that `variable` started with."""
    initial = initial_value(variable)
    if not isinstance(initial, Tensor):
        return _non_finite(initial)
    copied = [x for x in ancestors([initial]) if isinstance(x, Variable) and x.dtype.kind == "f"]
    if copied:  # Those variables have changed since, so the value cannot be computed again.
        return set().union(*(_initial(engine, x) for x in copied))
    return _non_finite(engine.run(Request(engine.graph, (initial,), dry=True), ())[0])
