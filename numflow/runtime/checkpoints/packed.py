"""Vectors of named scalars, which a checkpoint holds as the scalars.

One kernel serves a whole vector. Stored by name, its elements still find their places in a graph
that packs them in another order, or into other vectors.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from numflow._memory import Array
from numflow.errors import InvalidArgumentError
from numflow.graph.core import Graph, Variable, contents
from numflow.graph.dtypes import INT64
from numflow.runtime.engine import Engine


class Packed(Variable):
    """An int64 vector, at first zeros, whose elements a checkpoint holds under `names`."""

    __slots__ = ("names",)

    def __init__(self, names: Sequence[str], name: str) -> None:
        super().__init__(np.zeros(len(names), INT64), name, trainable=False)
        self.names = tuple(names)


def _vectors(graph: Graph) -> list[Packed]:
    return [variable for variable in contents(graph).state if isinstance(variable, Packed)]


def unpack(graph: Graph, arrays: dict[str, Array]) -> None:
    """Replaces each vector in `arrays` by its elements."""
    for vector in _vectors(graph):
        arrays.update(zip(vector.names, map(np.array, arrays.pop(vector.name)), strict=True))


def pack(
    engine: Engine, arrays: Mapping[str, Array], sources: Mapping[str, str]
) -> tuple[dict[str, Array], dict[str, str]]:
    """Joins a file's scalars into vectors, and returns the new `arrays` and `sources`.

    `sources` maps variables' names to names in the file. An element that the file lacks keeps the
    value that it has in the session.
    """
    arrays, sources = dict(arrays), dict(sources)
    for vector in _vectors(engine.graph):
        found = {i: sources.pop(name) for i, name in enumerate(vector.names) if name in sources}
        if found:
            values = engine.state.read(vector)
            for i, source in found.items():
                if (value := arrays.pop(source)).shape or value.dtype.kind not in "iu":
                    raise InvalidArgumentError(f"{source!r} in the file is not one whole number.")
                values[i] = value
            arrays[vector.name], sources[vector.name] = values, vector.name
    return arrays, sources
