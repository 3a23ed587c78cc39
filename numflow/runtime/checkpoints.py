"""Moving a session's state to and from a checkpoint."""

from __future__ import annotations

import contextlib
import difflib
import json
import math
import zlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory, _nest
from numflow._memory import Array
from numflow.errors import InvalidArgumentError, NotFoundError
from numflow.graph import dtypes, shapes
from numflow.graph.graph import Graph
from numflow.graph.node import Node, explain
from numflow.graph.tensor import Tensor, type_of
from numflow.ops.state import DRAW, Slot, Variable
from numflow.runtime import checkpoint_file, checkpoint_migration, requests
from numflow.runtime.checkpoint_file import Contents
from numflow.runtime.checkpoint_folder import Folder
from numflow.runtime.engine import Engine

Rename = Mapping[str, Any] | Callable[[str], Any] | None

_OWN, _COUNTERS = "numflow/", "numflow/counters/"
_ARRAY = "numflow/array"  # In JSON, {_ARRAY: name} stands for the array of that name.
_SHOWN_NAMES = 5


class Restored(NamedTuple):
    """The variables that the file had no value for, and the file's arrays that nothing took."""

    missing: list[str]
    unused: list[str]


def weights(graph: Graph) -> list[Variable]:
    """The model's own variables: not the step, and not an optimizer's."""
    return [variable for variable in graph.variables if variable not in graph._bookkeeping]


def trained_counters(graph: Graph) -> set[str]:
    return {node.inputs[0].name for node in graph._trained if node.op is DRAW}


def listing(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(map(repr, names[:_SHOWN_NAMES])) + more


def gather(engine: Engine) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and notes of a checkpoint."""
    engine.catch_up()
    state = engine.graph._state
    size = sum(math.prod(map(int, filter(None, v.shape))) * v.dtype.itemsize for v in state)
    _memory.require(size, "Saving {}.".format)
    arrays = {variable.name: engine.device.read(variable.name) for variable in state}
    notes = {
        "trained_counters": sorted(trained_counters(engine.graph)),
        "cycle": engine.cycle,
        "parts": {
            name: _to_json(part.state_dict(), name, arrays)
            for name, part in engine.stateful().items()
        },
    }
    return arrays, notes


def fingerprint(arrays: dict[str, Array], notes: dict[str, Any]) -> int:
    """Of all but the counters that an evaluation advances."""
    total = zlib.crc32(json.dumps(notes).encode())
    for name, array in arrays.items():
        if not name.startswith(_COUNTERS) or name in notes["trained_counters"]:
            total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total


def _to_json(value: Any, owner: str, arrays: dict[str, Array], depth: int = 0) -> Any:
    """Moves the arrays in `value` to `arrays`."""
    if depth > _nest.MAX_DEPTH:
        raise InvalidArgumentError(f"The state of {owner} nests over {_nest.MAX_DEPTH} deep.")
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        name = f"{_OWN}{owner}/{len(arrays)}"
        arrays[name] = np.asarray(value, value.dtype.newbyteorder("="), order="C")
        return {_ARRAY: name}
    if isinstance(value, Mapping) and all(isinstance(k, str) and k != _ARRAY for k in value):
        return {key: _to_json(item, owner, arrays, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json(item, owner, arrays, depth + 1) for item in value]
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or isinstance(value, str | int | float):
        return value
    raise InvalidArgumentError(
        f"The state of {owner} holds {value!r:.80}. A checkpoint takes numbers, strings, None, "
        "numeric arrays, lists, and dicts whose keys are strings."
    )


def _from_json(value: Any, arrays: Mapping[str, Array]) -> Any:
    if isinstance(value, list):
        return [_from_json(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return arrays[value[_ARRAY]]
    return {key: _from_json(item, arrays) for key, item in value.items()}


def find(path: Path) -> tuple[Path, Contents]:
    """The file at `path`, or the newest sound checkpoint in that folder."""
    if not path.is_dir():
        return path, checkpoint_file.read(path)
    if (newest := Folder(path).newest()) is None:
        raise NotFoundError(f"The folder {path} holds no checkpoint.")
    return newest


def restore(
    engine: Engine,
    path: Path,
    contents: Contents,
    variables: Iterable[Any] | None = None,
    rename: Rename = None,
    strict: bool = True,
) -> Restored:
    """Everything is checked before anything is changed."""
    graph, (arrays, notes, version) = engine.graph, contents
    if notes is not None:
        arrays = dict(arrays)
        stored = checkpoint_migration.Stored(arrays, notes, path, graph)
        checkpoint_migration.upgrade(stored, version)
    if variables is not None:
        wanted = [requests.find_variable(graph, item) for item in _nest.leaves(variables)]
    else:
        wanted = weights(graph) if notes is None else _resumable(graph, arrays, notes)
    sources = _sources(arrays, rename)
    missing = [variable.name for variable in wanted if variable.name not in sources]
    taken = {sources[variable.name] for variable in wanted if variable.name in sources}
    unused = [x for x in arrays if x not in taken and not (notes and x.startswith(_OWN))]
    if strict and missing:
        near = difflib.get_close_matches(missing[0], unused, 1, cutoff=0)
        hint = f" Of its {len(unused)} unused names, the nearest is {near[0]!r}." if near else ""
        raise NotFoundError(f"{path} has no value for {listing(missing)}.{hint}")
    values: dict[Tensor, Array] = {
        variable: _fitted(variable, arrays[source], f"{source!r} in {path}")
        for variable in wanted
        if (source := sources.get(variable.name)) is not None
    }
    if notes is None or variables is not None:
        engine.write(values)
    else:
        _resume(engine, values, _from_json(notes["parts"], arrays))
        engine.cycle = engine.cycle_to_resume = notes["cycle"] and tuple(notes["cycle"])
    return Restored(missing, unused)


def _resumable(graph: Graph, arrays: Mapping[str, Array], notes: dict[str, Any]) -> list[Variable]:
    """All state, but for counters that have no counterpart.

    Datasets are named by number, so the test data of a script that only predicts has the name that
    the training data had. It must not get its position.
    """
    now, then = trained_counters(graph), set(notes["trained_counters"])
    return [
        v
        for v in graph._state
        if not (isinstance(v, Slot) and v.name.startswith(_COUNTERS))
        or v.name in now
        or (v.name in arrays and v.name not in then)
    ]


def _sources(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """For each variable's name, the name in the file."""
    if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
        raise InvalidArgumentError(f"rename must be a dict or a function, not {rename!r}.")
    sources: dict[str, str] = {}
    for name in names:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        new = new.name if isinstance(new, Node) else new
        if new is not None and sources.setdefault(new, name) != name:
            raise InvalidArgumentError(f"Both {sources[new]!r} and {name!r} would go to {new!r}.")
    return sources


def _fitted(variable: Variable, array: Array, source: str) -> Array:
    if array.shape != variable.shape:
        hint = ", which is its transpose" if array.shape[::-1] == variable.shape else ""
        complaint = f"is {type_of(variable)}, but {source} is {shapes.show(array.shape)}{hint}"
        raise InvalidArgumentError(explain(variable, complaint))
    return dtypes.convert(array, variable.dtype, lambda c: explain(variable, f"from {source} {c}"))


def _resume(engine: Engine, values: dict[Tensor, Array], states: dict[str, Any]) -> None:
    with contextlib.ExitStack() as undo:
        for name, part in engine.stateful().items():
            if name in states:
                arrays: dict[str, Array] = {}
                before = _to_json(part.state_dict(), name, arrays)
                copies = {key: array.copy() for key, array in arrays.items()}
                undo.callback(part.load_state_dict, _from_json(before, copies))
                try:
                    part.load_state_dict(states[name])
                except Exception as error:
                    error.add_note(f"  in load_state_dict of {name}")
                    raise
        undo.pop_all()
    engine.write(values)
