"""Gives the stored values of hooks' variables to the hooks that they belong to.

Such a variable's name depends on which other hooks there are, so it is not matched by name.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from numflow._memory import Array
from numflow.declarations.hook_variables import HookVariables
from numflow.graph.core import Graph, Variable, contents
from numflow.runtime.engine import Engine

NOTE = "hook_variables"  # The note that lists them. Files from before it are matched by name.


def of_graph(graph: Graph) -> list[Variable]:
    """The variables that any session's hooks have made in `graph`."""
    owned = HookVariables.of(graph)
    return [variable for variable in contents(graph).state if variable in owned]


def renamed(
    engine: Engine, arrays: Mapping[str, Array], notes: Mapping[str, Any]
) -> dict[str, Array]:
    """A checkpoint's `arrays`, with those of hooks under their variables' names in this session.

    The arrays of hooks that the session lacks are left out.
    """
    variables = of_graph(engine.graph)
    if NOTE not in notes:
        return dict(arrays)
    stored = {name: arrays[name] for name in notes[NOTE]}
    # A session without the hook may still read a variable that the hook has left in the graph.
    sources: dict[str, str | None] = {
        x.name: x.name for x in variables if x.name in stored and stored[x.name].shape == x.shape
    }
    for part in engine.checkpoint_parts.values():
        if hasattr(part, "match_variables"):
            sources |= part.match_variables(notes["parts"])
    hidden = stored.keys() | {x.name for x in variables}.difference(notes["weights"])
    others = {name: array for name, array in arrays.items() if name not in hidden}
    return others | {new: stored[old] for new, old in sources.items() if old in stored}
