"""Calling the function that turns a file's arrays into variables' values, for a restore."""

from __future__ import annotations

import difflib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from numflow._memory import Array
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.graph import dtypes
from numflow.graph.core import Graph, Variable
from numflow.runtime import requests

Convert = Callable[[Mapping[str, Array]], Mapping[Any, Any]] | None


class _Absent(NotFoundError, KeyError):
    """A name that the file lacks. It is a `KeyError`, so that `get` works."""

    __str__ = Exception.__str__


class _Watched(Mapping[str, Array]):
    """A file's arrays, with a record of which have been read."""

    def __init__(self, path: Path, arrays: Mapping[str, Array]) -> None:
        self._path, self._arrays, self._names = path, arrays, dict.fromkeys(arrays)
        self.read: set[str] = set()

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            near = difflib.get_close_matches(str(name), self._names, 1, cutoff=0)
            hint = f" The nearest name is {near[0]!r}." if near else ""
            raise _Absent(f"{self._path} has no array {name!r}.{hint}")
        self.read.add(name)
        return self._arrays[name].copy()  # The function may change it, and a snapshot must last.


def converted(
    graph: Graph, path: Path, arrays: Mapping[str, Array], convert: Convert
) -> tuple[dict[Variable, Array], set[str]]:
    """The values that `convert` makes of `arrays`, and the names of the arrays that it read."""
    if convert is None:
        return {}, set()
    if not callable(convert):
        raise InvalidArgumentError(f"convert must be a function, not {convert!r:.80}.")
    given = convert(watched := _Watched(path, arrays))
    if not isinstance(given, Mapping):
        raise InvalidArgumentError(f"convert must return a dict of arrays, not {given!r:.80}.")
    values: dict[Variable, Array] = {}
    for key, value in given.items():
        if (variable := requests.find_variable(graph, key)) in values:
            raise InvalidArgumentError(f"convert gave two values for {variable.name!r}.")
        label = f"The value from convert for {variable.name!r}"
        values[variable] = dtypes.numeric(value, lambda c: f"{label} {c}.")  # noqa: B023
    return values, watched.read
