"""The record of which variables belong to which hook.

A hook makes its variables again for each session. Each then takes the name and the place of its
predecessor, so that a graph's state does not grow with the number of its sessions. Likewise each of
the hook's random ops takes over its predecessor's path, and so draws the same numbers.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import re
import threading
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from contextvars import ContextVar

from numflow.graph import context
from numflow.graph.core import Graph, Node, Slot, Tensor, Variable, contents
from numflow.graph.declarations import Declarations
from numflow.graph.variables import initial_value, set_trainable
from numflow.graph.walk import ancestors

_LAYER_NUMBER = re.compile(r"_\d+(?=/)")  # A layer that is made again gets the next number.
_PATHS: ContextVar[Callable[[Graph, str], str] | None] = ContextVar("paths", default=None)


class Owner:
    """One hook's share of a graph's variables, which passes from session to session.

    Variables are listed by a key that says where the hook made them, and under what name. Unlike a
    variable's name, the key does not depend on the other hooks.

    Attributes:
        variables: The variables of the hook that is the owner now.
        known: Those, and the variables of the earlier owners.
        paths: The paths of all their random ops.
        hook: Returns the hook, if it is still alive.
    """

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.known: dict[str, Variable] = {}
        self.paths: dict[str, str] = {}
        self.hook: Callable[[], object] = lambda: None


class HookVariables(Declarations):
    """The variables that hooks have made in a graph.

    Attributes:
        writes: Each such variable, with the ops that write it.
        anonymous: Those that have no name, and whose initial value reads no other variable.
    """

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.writes: dict[Variable, list[Node]] = {}
        self.anonymous: set[Variable] = set()
        self._owners: dict[str, list[Owner]] = collections.defaultdict(list)
        self._unsettled: set[Variable] = set()  # Made by a hook's method that has not returned.
        self._lock = threading.RLock()

    def __contains__(self, variable: Node) -> bool:
        # An optimizer or a metric may make its own state while a hook is using it.
        is_others = variable in self._unsettled and variable in contents(self.graph).bookkeeping
        return variable in self.writes and not is_others

    def owners_for(self, hooks: Sequence[tuple[str, object]]) -> list[Owner]:
        """An owner for each (name, hook) of a session: its old one, or else one of that name."""
        with self._lock:
            free = {name: list(self._owners[name]) for name, _ in hooks}
            found: dict[int, Owner] = {}
            for i, (name, hook) in enumerate(hooks):
                if own := [x for x in free[name] if x.hook() is hook]:
                    free[name].remove(own[0])
                    found[i] = own[0]
            for i, (name, hook) in enumerate(hooks):
                if i not in found:
                    found[i] = self._successor(name, free[name].pop(0) if free[name] else None)
                    with contextlib.suppress(TypeError):  # Not every object has weak references.
                        found[i].hook = weakref.ref(hook)
            return [found[i] for i in range(len(hooks))]

    @contextlib.contextmanager
    def making(self, owner: Owner, place: str, *, again: bool = False) -> Iterator[None]:
        """Gives `owner` the variables that are made inside the block.

        `place` is a part of their keys. `again` says that the session has had a block of that
        `place` before, whose anonymous variables may still be in use.
        """
        inside, made = contents(self.graph), dict[str, Variable]()
        drawn = set(owner.paths if again else ())

        def path_for(graph: Graph, wanted: str) -> str:
            if graph is not self.graph:
                return contents(graph).claim_path(wanted)
            drawn.add(key := _key(place, wanted, drawn))
            if key not in owner.paths:
                owner.paths[key] = inside.claim_path(wanted)
            return owner.paths[key]

        def adopt(graph: Graph, variable: Variable, name: str | None) -> Variable | None:
            if graph is not self.graph or isinstance(variable, Slot):
                return None
            name = name or "+".join(x.name for x in _read_at_first(variable))
            if not name:
                self.anonymous.add(variable)
            taken = made.keys() | (owner.variables if again and not name else ())
            key = _key(place, context.SCOPE.get(), taken, name)
            made[key], self.writes[variable] = variable, []
            self._unsettled.add(variable)
            old = owner.known.get(key)
            return old if old is not None and _can_replace(variable, old) else None

        adopting = context.setting(context.ADOPT, adopt)
        with self._lock, self.graph, adopting, context.setting(_PATHS, path_for):
            try:
                yield
            finally:
                for key, variable in made.items():
                    if variable in self:
                        owner.variables[key] = owner.known[key] = variable
                        set_trainable(variable, False)
                    else:
                        del self.writes[variable]
                self._unsettled.difference_update(made.values())
                inside.mark_bookkeeping(*made.values())

    def _successor(self, name: str, earlier: Owner | None) -> Owner:
        """A new owner in place of `earlier`, which an open session may still be using."""
        owner, owners = Owner(), self._owners[name]
        if earlier is None:
            owners.append(owner)
        else:
            owner.known, owner.paths = earlier.known, earlier.paths
            owners[owners.index(earlier)] = owner
        return owner


def random_path(graph: Graph, wanted: str) -> str:
    """The path for a new random op. It is unique, unless a hook is making the op again."""
    path_for = _PATHS.get()
    return path_for(graph, wanted) if path_for else contents(graph).claim_path(wanted)


def _key(place: str, scope: str, taken: Container[str], name: str = "") -> str:
    """The first key for `name` that is not `taken`."""
    stem = f"{place}/{_LAYER_NUMBER.sub('', scope)}{name}"
    return next(key for i in itertools.count() if (key := f"{stem}#{i}") not in taken)


def _read_at_first(variable: Variable) -> list[Variable]:
    """The variables that the initial value of `variable` is computed from."""
    initial = initial_value(variable)
    needed = ancestors([initial]) if isinstance(initial, Tensor) else []
    return [x for x in needed if isinstance(x, Variable)]


def _can_replace(new: Variable, old: Variable) -> bool:
    """Whether `new` fits in the place of `old`. Sessions initialise variables in that order."""
    is_in_time = all(x.index < old.index for x in _read_at_first(new))
    return (type(new), new.dtype, new.shape) == (type(old), old.dtype, old.shape) and is_in_time
