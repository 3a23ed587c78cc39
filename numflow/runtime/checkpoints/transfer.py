"""Moving a session's state to and from a checkpoint."""

from __future__ import annotations

import contextlib
import difflib
import math
import os
import weakref
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from numflow import _memory, _nest
from numflow._memory import Array
from numflow.declarations.freezing import Freezing
from numflow.declarations.resources import Resources
from numflow.declarations.training import Trained
from numflow.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError
from numflow.graph import dtypes, shapes
from numflow.graph.core import Graph, Node, Slot, Tensor, Variable, contents, type_of
from numflow.graph.walk import ancestors, explain
from numflow.runtime import requests
from numflow.runtime.checkpoint_folder import Folder
from numflow.runtime.checkpoints import (
    divergence,
    file_format,
    hook_variables,
    job,
    migration,
    packed,
    resuming,
    training_data,
)
from numflow.runtime.checkpoints.conversion import Convert, converted
from numflow.runtime.checkpoints.file_format import SAVER, Contents, FileKind
from numflow.runtime.checkpoints.migration import StoredCheckpoint
from numflow.runtime.engine import Engine, Stateful

Rename = Mapping[str, Any] | Callable[[str], Any] | None

_OWN = "numflow/"
_ARRAY = "numflow/array"  # In JSON, {_ARRAY: name} stands for the array of that name.
_LEFT_OUT = "numflow/left_out"  # It stands in place of a state that was not taken.
_TRAINABLE = "trainable"  # The part that holds the changes of `trainable` during the job.
_SHOWN_NAMES = 5
_PARTLY = " To take a part of it on purpose, pass `variables`, `rename` or strict=False."


class Restored(NamedTuple):
    """The variables that the file had no value for, and the file's arrays that nothing took."""

    missing: list[str]
    unused: list[str]


def listing(names: list[str]) -> str:
    """Formats the first few of `names` for a message."""
    more = f" and {len(names) - _SHOWN_NAMES} more" if len(names) > _SHOWN_NAMES else ""
    return ", ".join(map(repr, names[:_SHOWN_NAMES])) + more


def _stateful_objects(engine: Engine) -> dict[str, Stateful]:
    """Returns what a checkpoint holds besides variables, by name."""
    resources = {
        f"resources/{path}": engine.resource(path) for path in Resources.of(engine.graph).by_path
    }
    return {**engine.checkpoint_parts, **resources}


def gather(engine: Engine, without: object = None) -> tuple[dict[str, Array], dict[str, Any]]:
    """Collects the session's state as the arrays and the JSON notes of a checkpoint.

    Restoring the result leaves the state of the hook `without` alone.
    """
    engine.catch_up()
    state = contents(engine.graph).state
    size = sum(math.prod(map(int, filter(None, v.shape))) * v.dtype.itemsize for v in state)
    _memory.require(size, "Saving {}.".format)
    arrays = {variable.name: engine.state.read(variable) for variable in state}
    packed.unpack(engine.graph, arrays)
    notes: dict[str, Any] = {
        "weights": [variable.name for variable in engine.graph.model_variables],
        "data": [source._asdict() for source in job.identity_of(engine).sources()],
        "trained_counters": sorted(resuming.trained_counters(engine.graph)),
        hook_variables.NOTE: [x.name for x in hook_variables.of_graph(engine.graph)],
        "cycle": engine.cycle.current,
        "parts": {
            name: _LEFT_OUT if part is without else _to_json(part.state_dict(), name, arrays)
            for name, part in _stateful_objects(engine).items()
        },
    }
    if switches := Freezing.of(engine.graph).state_dict():
        notes["parts"][_TRAINABLE] = switches
    return arrays, notes


def save(engine: Engine, path: Path) -> None:
    """Writes a checkpoint. Refuses to replace a model, foreign weights or another job's file."""
    arrays, notes = gather(engine)
    divergence.require_finite(engine, contents(engine.graph).state, f"save {path}", arrays)
    if os.access(path, os.R_OK):
        kind, stored, _ = file_format.header(path)
        is_others = SAVER in stored and stored[SAVER] != job.identity_of(engine).id
        if is_others or kind in (FileKind.MODEL, FileKind.WEIGHTS):
            what = "another job's checkpoint" if is_others else kind.value
            raise FailedPreconditionError(
                f"Will not replace {path}: it is {what}. Use another path."
            )
    file_format.write(path, arrays, notes, inputs=training_data.mapped_files(engine.graph))


def _to_json(value: Any, owner: str, arrays: dict[str, Array], depth: int = 0) -> Any:
    """Converts the state of `owner` to JSON data, moving the arrays in it to `arrays`."""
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
    """The inverse of `_to_json`."""
    if isinstance(value, list):
        return [_from_json(item, arrays) for item in value]
    if not isinstance(value, dict):
        return value
    if _ARRAY in value:
        return arrays[value[_ARRAY]]
    return {key: _from_json(item, arrays) for key, item in value.items()}


def find(path: Path) -> tuple[Path, Contents]:
    """Reads the file at `path`, or the newest undamaged checkpoint in that folder."""
    if not path.is_dir():
        return path, file_format.read(path)
    if (newest := Folder(path).newest(file_format.read)) is None:
        raise NotFoundError(f"The folder {path} holds no checkpoint.")
    return newest


def restore(
    engine: Engine,
    path: Path,
    stored: Contents,
    variables: Iterable[Any] | None = None,
    rename: Rename = None,
    strict: bool = True,
    same_job: bool = False,
    rewind_data: bool = True,
    is_rollback: bool = False,
    convert: Convert = None,
) -> Restored:
    """Restores the contents of the file at `path`. All is checked before anything is changed.

    With `same_job`, as for a saver, a checkpoint of another model, data or seed is refused, an
    added optimizer starts afresh, and what is built before the next step is restored too.
    Without `rewind_data`, the datasets stay where they are. Only with `is_rollback` does it undo
    the program's own changes of `trainable`.
    """
    with Freezing.of(engine.graph).undone_on_error():
        options = strict, same_job, rewind_data, is_rollback
        return _restore(engine, path, stored, variables, rename, convert, *options)


def _restore(
    engine: Engine,
    path: Path,
    stored: Contents,
    variables: Iterable[Any] | None,
    rename: Rename,
    convert: Convert,
    strict: bool,
    same_job: bool,
    rewind_data: bool,
    is_rollback: bool,
) -> Restored:
    freezing = Freezing.of(engine.graph)
    graph, (arrays, notes, version) = engine.graph, stored
    if notes is not None:
        arrays, notes = _upgraded(graph, path, stored)
    optional: set[Variable] = set()
    if variables is not None:
        wanted = [requests.find_variable(graph, item) for item in _nest.leaves(variables)]
    elif notes is None:
        wanted = graph.model_variables
    else:
        stored_notes = notes
        arrays, notes, slots = resuming.adapt(engine, path, arrays, notes, same_job)
        if not rewind_data:
            notes, slots = resuming.without_positions(graph, notes, slots)
        # Unfreezing makes optimizers' and hooks' variables, so it comes before they are matched.
        switches = notes["parts"].get(_TRAINABLE, {})
        freezing.load_state_dict(switches, overrides=is_rollback)
        freezing.replay(switches, engine.catch_up)
        engine.catch_up()
        arrays = hook_variables.renamed(engine, arrays, stored_notes)
        wanted = _resumed_state(graph, slots)
        # The file may lack the variables of a metric or a hook that was added after the save.
        optional = contents(graph).bookkeeping.difference(ancestors(training_data.updates(graph)))
        optional.update(freezing.late_state)
    sources = _sources(arrays, rename)
    made, read = converted(graph, path, arrays, convert)
    if variables is None:
        wanted = list(dict.fromkeys([*wanted, *made]))
    # Another tool's file has no notes. It is not packed, so that only the arrays in use are read.
    if notes is not None:
        arrays, sources = packed.pack(engine, arrays, sources)
    copied = [variable for variable in wanted if variable not in made]
    missing = [variable for variable in copied if variable.name not in sources]
    taken = read | {sources[variable.name] for variable in copied if variable.name in sources}
    unused = [x for x in arrays if x not in taken and not (notes and x.startswith(_OWN))]
    if same_job and not unused:  # Then no optimizer has been replaced or renumbered.
        optional = contents(graph).bookkeeping
    lacking = {*missing} - optional
    is_other_model = not lacking or not lacking <= contents(graph).bookkeeping
    advice = resuming.other_job_advice(path, is_other_model=is_other_model) if same_job else ""
    if strict and (needed := [variable.name for variable in missing if variable in lacking]):
        near = difflib.get_close_matches(needed[0], unused, 1, cutoff=0)
        hint = f" Of its {len(unused)} unused names, the nearest is {near[0]!r}." if near else ""
        raise NotFoundError(f"{path} has no value for {listing(needed)}.{hint}{advice}")
    if strict and variables is None and version is not None:
        left = set(sources.values()).intersection(notes["weights"] if notes else arrays)
        if extra := [x for x in unused if x in left and not x.startswith(_OWN)]:
            raise FailedPreconditionError(
                f"{path} is of another model: the graph has no place for {listing(extra)}. Layers "
                "are matched by name, so the others may not be the ones meant. If the program "
                f"builds these later, build them before the restore.{advice or _PARTLY}"
            )
    values: dict[Tensor, Array] = {
        variable: _fitted(variable, arrays[source], f"{source!r} in {path}", advice)
        for variable in copied
        if (source := sources.get(variable.name)) is not None
    }
    values |= {x: _fitted(x, made[x], "its value from convert", "") for x in wanted if x in made}
    divergence.note_given(engine, values)
    if notes is None or variables is not None:
        engine.write(values)
    else:
        _resume(engine, values, _from_json(notes["parts"], arrays))
        engine.cycle.restore(notes["cycle"])
        for variable in *freezing.late_state, *hook_variables.of_graph(graph):
            if variable not in values:
                engine.state.reset(variable)
    job.identity_of(engine).jumps.append(engine.step)
    if same_job:
        engine.call_after_growth(_LateRestore(engine, path, values))
    return Restored([variable.name for variable in missing], unused)


class _LateRestore:
    """Restores the optimizers and datasets that a program builds after its session has resumed.

    It acts only until the step changes: what is built after that is new to the job.
    """

    def __init__(self, engine: Engine, path: Path, restored: Iterable[Tensor]) -> None:
        # A weak reference, so that a session which is never closed is still freed at once.
        self._engine, self._path, self._restored = weakref.proxy(engine), path, set(restored)
        self._moment, self._size = self._now(), self._graph_size()

    def _now(self) -> tuple[int, int]:
        """Returns a value that changes with any step, restore or new global step."""
        return self._engine.step, len(job.identity_of(self._engine).jumps)

    def _graph_size(self) -> tuple[int, int]:
        return len(contents(self._engine.graph).state), len(Trained.of(self._engine.graph).draws)

    def __call__(self) -> None:
        engine, path = self._engine, self._path
        if self._now() != self._moment or self._graph_size() == self._size:
            return
        arrays, notes = _upgraded(engine.graph, path, file_format.read(path))
        arrays = hook_variables.renamed(engine, arrays, notes)
        arrays, _, slots = resuming.adapt(engine, path, arrays, notes, same_job=True)
        arrays, _ = packed.pack(engine, arrays, _sources(arrays, None))
        values: dict[Tensor, Array] = {
            variable: _fitted(variable, arrays[variable.name], f"its value in {path}", "")
            for variable in _resumed_state(engine.graph, slots)
            if variable.name in arrays and variable not in self._restored
        }
        engine.write(values)
        self._restored.update(values)
        self._size = self._graph_size()


def _upgraded(
    graph: Graph, path: Path, stored: Contents
) -> tuple[dict[str, Array], dict[str, Any]]:
    """Returns a checkpoint's arrays and notes in the current format version."""
    arrays, notes = dict(stored.arrays), stored.notes or {}
    migration.upgrade(StoredCheckpoint(arrays, notes, path, graph), stored.version or 1)
    return arrays, notes


def _resumed_state(graph: Graph, slots: set[str]) -> list[Variable]:
    """Returns the state that a resume restores: all variables, and the internal `slots`."""
    return [x for x in contents(graph).state if not isinstance(x, Slot) or x.name in slots]


def require_same_job(engine: Engine, path: Path, stored: Contents) -> None:
    """Refuses the checkpoint of a second saver's folder if another model, data or seed made it."""
    graph = engine.graph
    arrays, notes = _upgraded(graph, path, stored)
    resuming.adapt(engine, path, arrays, notes, same_job=True)
    shapes_then = {name: arrays[name].shape for name in notes["weights"]}
    if shapes_then != {variable.name: variable.shape for variable in graph.model_variables}:
        advice = resuming.other_job_advice(path, is_other_model=True)
        raise FailedPreconditionError(f"{path} is of another model.{advice}")


def _sources(names: Iterable[str], rename: Rename) -> dict[str, str]:
    """Applies `rename`, and returns a map from each variable's name to its name in the file."""
    if not (rename is None or isinstance(rename, Mapping) or callable(rename)):
        raise InvalidArgumentError(f"rename must be a dict or a function, not {rename!r}.")
    sources: dict[str, str] = {}
    for name in names:
        new = rename(name) if callable(rename) else (rename or {}).get(name, name)
        new = new.name if isinstance(new, Node) else new
        if new is not None and name.startswith(_OWN):
            # A counter's name includes its layer's, so a renamed counter may collide with one that
            # was not renamed. The renamed one wins.
            sources[new] = name if new != name else sources.get(new, name)
        elif new is not None and sources.setdefault(new, name) != name:
            raise InvalidArgumentError(f"Both {sources[new]!r} and {name!r} would go to {new!r}.")
    return sources


def _fitted(variable: Variable, array: Array, source: str, advice: str) -> Array:
    """Checks the shape of `array` against `variable`, and converts it to the same dtype."""
    if array.shape != variable.shape:
        hint = ", which is its transpose" if array.shape[::-1] == variable.shape else ""
        complaint = f"is {type_of(variable)}, but {source} is {shapes.show(array.shape)}{hint}"
        raise InvalidArgumentError(explain(variable, complaint) + advice)
    return dtypes.convert(array, variable.dtype, lambda c: explain(variable, f"from {source} {c}"))


def _resume(engine: Engine, values: dict[Tensor, Array], states: dict[str, Any]) -> None:
    """Loads the hooks' and resources' `states`, then `values`. A failure undoes the loads."""
    # Hooks' states are matched by what each hook watches.
    for part in engine.checkpoint_parts.values():
        states = part.match(states) if hasattr(part, "match") else states
    with contextlib.ExitStack() as undo:
        for name, part in _stateful_objects(engine).items():
            if not (isinstance(state := states.get(name, _LEFT_OUT), str) and state == _LEFT_OUT):
                arrays: dict[str, Array] = {}
                before = _to_json(part.state_dict(), name, arrays)
                copies = {key: array.copy() for key, array in arrays.items()}
                undo.callback(part.load_state_dict, _from_json(before, copies))
                try:
                    part.load_state_dict(state)
                except Exception as error:
                    error.add_note(f"  in load_state_dict of {name}")
                    raise
        undo.pop_all()
    engine.write(values)
