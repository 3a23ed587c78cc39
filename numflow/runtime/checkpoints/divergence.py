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
from numflow.compiler.passes.lower import Request
from numflow.errors import NonFiniteError
from numflow.graph.node import Node, ancestors, operands
from numflow.graph.tensor import Tensor
from numflow.ops import sources
from numflow.ops.stateful import state
from numflow.ops.stateful.state import Variable
from numflow.runtime.engine import Engine

_NAN, _INFINITIES = "NaN", frozenset({"inf", "-inf"})
_WRITES = state.ASSIGN, state.ASSIGN_ADD, state.ASSIGN_ROWS

# For each session, the infinities that the user has put in each variable.
_given: weakref.WeakKeyDictionary[Engine, dict[str, set[str]]] = weakref.WeakKeyDictionary()


def _non_finite(array: Any) -> set[str]:
    """Which of NaN, inf and -inf it holds. A finite array costs no extra memory."""
    if array.dtype.kind != "f" or not array.size or -np.inf < array.min() <= array.max() < np.inf:
        return set()
    found = {_NAN: np.isnan(array), "inf": array == np.inf, "-inf": array == -np.inf}
    return {kind for kind, places in found.items() if places.any()}


def note_given(engine: Engine, values: Mapping[Tensor, Array]) -> None:
    """Records the infinities in `values`, before they are stored on the user's behalf."""
    for variable, array in values.items():
        if found := _non_finite(array) & _INFINITIES:
            # Writing back what training produced does not make it deliberate.
            found -= _non_finite(engine.device.read(variable.name))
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
    for variable in engine.graph._state if variables is None else variables:
        if isinstance(variable, Variable) and variable.dtype.kind == "f":
            array = engine.device.read(variable.name) if values is None else values[variable.name]
            if (found := _non_finite(array)) and (found := found - _allowed(engine, variable)):
                raise NonFiniteError(
                    f"Will not {action}: {variable.name!r} holds {min(found)} at step "
                    f"{engine.step}, so training has diverged. Earlier files are untouched. Go on "
                    "from one with a lower learning rate or clip_norm; a NanGuard stops at the "
                    "first bad update. A variable that only records a value needs trainable=False."
                    f"\n  built at {variable.origin}"
                )


def _allowed(engine: Engine, variable: Variable) -> set[str]:
    """The non-finite values that `variable` may hold."""
    graph = variable.graph
    users = [node for node in graph._trained if any(x is variable for x in node.inputs)]
    writes = [node for node in users if node.op in _WRITES and node.inputs[0] is variable]
    if not variable.trainable and len(writes) in (0, len(users)):
        return {_NAN, *_INFINITIES}  # Training does not write it, or only records a value in it.
    allowed = _initial(engine, variable) | _given.get(engine, {}).get(variable.name, set())
    if not variable.trainable and variable not in graph._bookkeeping:
        return allowed | _INFINITIES
    for node in ancestors([write.inputs[1] for write in writes], _forward_operands):
        if node.op is sources.CONSTANT:
            allowed |= _non_finite(node.attrs["value"]) & _INFINITIES
    return allowed


def _forward_operands(node: Node) -> tuple[Node, ...]:
    """Stops at gradients and batches: an infinity in the loss or the data excuses no weight."""
    is_batch = any(x in node.graph._unfeedable for x in node.inputs)
    return () if node.source is not None or is_batch else operands(node)


def _initial(engine: Engine, variable: Variable) -> set[str]:
    initial = variable._initial
    if not isinstance(initial, Tensor):
        return _non_finite(initial)
    copied = [x for x in ancestors([initial]) if isinstance(x, Variable) and x.dtype.kind == "f"]
    if copied:  # They have changed since, so it cannot be computed again.
        return set().union(*(_initial(engine, x) for x in copied))
    return _non_finite(engine.run(Request(engine.graph, (initial,), dry=True), ())[0])
