"""Matches the hooks' states in a checkpoint with the hooks of the session that resumes it."""

from __future__ import annotations

import inspect
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, TypedDict

from numflow.declarations.hook_variables import Owner
from numflow.errors import FailedPreconditionError
from numflow.graph.core import Node
from numflow.hooks.dispatch.adapter import HookAdapter
from numflow.hooks.spec import Hook
from numflow.runtime.engine import Stateful

_INDEX, _PREFIX = "hooks", "hooks/"


class _HookDescription(TypedDict):
    """What tells a hook from the others in a checkpoint.

    Attributes:
        kind: The name of the hook's class or plugin.
        watches: The metric or tensor that the hook watches. A state never goes to a hook that
            watches something else.
        texts, numbers: The constructor's arguments, which tell hooks apart if nothing else does.
    """

    kind: str
    watches: list[str]
    texts: list[str]
    numbers: list[str]


class StateIndex:
    """The part of a checkpoint that says which hook each state and each variable belongs to.

    It is made before `begin`, which may change the attributes that describe a hook.
    """

    def __init__(self, owners: Mapping[HookAdapter, Owner]) -> None:
        self._owners = {_PREFIX + x.unique_name: owner for x, owner in owners.items()}
        self._described = {_PREFIX + x.unique_name: _describe(x) for x in owners}
        self._stateful: dict[str, Any] = {
            _PREFIX + x.unique_name: x.hook for x in owners if x.is_stateful
        }

    @property
    def _hooks(self) -> dict[str, _HookDescription]:
        """The hooks that have anything to store, by their names in a checkpoint."""
        described = self._described.items()
        return {k: x for k, x in described if k in self._stateful or self._owners[k].variables}

    def checkpoint_parts(self) -> dict[str, Stateful]:
        """The stateful hooks by their names in a checkpoint, and this index."""
        return self._stateful | {_INDEX: self} if self._described else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            name: {**x, "variables": {k: v.name for k, v in self._owners[name].variables.items()}}
            for name, x in self._hooks.items()
        }

    def match_variables(self, states: dict[str, Any]) -> dict[str, str | None]:
        """For each variable of the hooks, its name in the checkpoint that has `states`, if any."""
        index = states.get(_INDEX, {})
        stored = {new: index[old].get("variables", {}) for old, new in self._by_description(index)}
        return {
            variable.name: stored.get(name, {}).get(key)
            for name, owner in self._owners.items()
            for key, variable in owner.variables.items()
        }

    def load_state_dict(self, state: Any, /) -> None:
        """Does nothing: `match` has already used the stored index."""

    def match(self, states: dict[str, Any]) -> dict[str, Any]:
        """`states`, with each hook's state under the name that its hook has in this session."""
        stored = [name for name in states if name.startswith(_PREFIX)]
        index = states.get(_INDEX)
        pairs = self._in_order(stored) if index is None else self._by_description(index)
        others = {name: state for name, state in states.items() if name not in stored}
        return others | {new: states[old] for old, new in pairs if old in states}

    def _in_order(self, stored: list[str]) -> list[tuple[str, str]]:
        """Pairs stored and new names by order. Format version 1 has only `Kind`, `Kind_1` etc."""
        pairs: list[tuple[str, str]] = []
        for new in _grouped(self._hooks, list(self._stateful), ["kind"]).values():
            kind = self._hooks[new[0]]["kind"]
            old = [x for x in stored if re.fullmatch(rf"{re.escape(_PREFIX + kind)}(_\d+)?", x)]
            if old and len(old) != len(new):
                raise _ambiguous(
                    kind, old, new, "Train on once with the hooks that it was saved with"
                )
            pairs += zip(old, new, strict=False)
        return pairs

    def _by_description(self, index: dict[str, _HookDescription]) -> list[tuple[str, str]]:
        """Pairs stored and new names: first hooks that agree in everything, then in less."""
        pairs: dict[str, str] = {}
        keys = ["kind", "watches", "texts", "numbers"]
        for size in 4, 3, 2:
            old = _grouped(index, [x for x in index if x not in pairs], keys[:size])
            left = [x for x in self._hooks if x not in pairs.values()]
            for key, new in _grouped(self._hooks, left, keys[:size]).items():
                kind = self._hooks[new[0]]["kind"]
                kinds = [x["kind"] for x in (*index.values(), *self._hooks.values())]
                if size == 2 and kinds.count(kind) > 2:
                    # Among several hooks of one kind, different texts mean different hooks.
                    continue
                if len(old[key]) == len(new):
                    pairs.update(zip(old[key], new, strict=True))
                elif old[key] and size == 3:
                    advice = "Keep those hooks, or give each a `monitor` attribute of its own"
                    raise _ambiguous(kind, old[key], new, advice)
        return list(pairs.items())


def _grouped(
    hooks: Mapping[str, Any], names: list[str], keys: list[str]
) -> defaultdict[str, list[str]]:
    """Groups `names` by the values that their descriptions have for `keys`."""
    groups = defaultdict(list)
    for name in names:
        groups[repr([hooks[name][key] for key in keys])].append(name)
    return groups


def _ambiguous(kind: str, old: list[str], new: list[str], advice: str) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"The checkpoint has the state of {len(old)} {kind} and this session has {len(new)}, and "
        f"nothing says which belongs to which. {advice}; or restore only variables, with "
        "session.restore(path, variables=...)."
    )


def _describe(adapter: HookAdapter) -> _HookDescription:
    hook = adapter.hook
    watches = [_text(getattr(hook, x, None)) for x in getattr(hook, "state_key", Hook.state_key)]
    arguments = inspect.signature(type(hook).__init__).parameters
    values = {name: getattr(hook, name, getattr(hook, f"_{name}", None)) for name in arguments}
    values.setdefault("fetches", getattr(hook, "fetches", None))
    return {
        "kind": adapter.name,
        "watches": [text for text in watches if text],
        "texts": [f"{name}={text}" for name, x in values.items() if (text := _text(x))],
        "numbers": [f"{name}={x}" for name, x in values.items() if isinstance(x, int | float)],
    }


def _text(value: Any) -> str | None:
    """A string, or the name that a tensor was given. Default names change with the graph."""
    if isinstance(value, Node):
        return None if value.name.endswith(f":{value.index}") else value.name
    return value if isinstance(value, str) else None
